import shutil
import subprocess

import pytest

from tests.support.servers import FILE_BYTES, disk_of, files, flush, load, request, store, until


def errors(server, kind):
    return sum(queue["errors"][kind] for queue in disk_of(server)["queues"])


def comes_back_from_disk(server, engine, name):
    store(engine, name, 2)
    server.clear("ram")
    return load(engine, name, 2) == 2


@pytest.mark.fault(11)
def test_after_kill_9_whole_files_hit_and_are_not_rewritten_and_the_partial_one_goes(lab):
    server = lab.server("--disk", lab.disk)
    store(lab.engine(), "a", 101)
    flush(server)
    server.kill()
    names = [path.name.split(".") for path in files(lab.disk)]
    (last,) = {key for key, _, _ in names} - {parent for _, parent, _ in names}
    (cut,) = lab.disk.glob(f"kvtier/v1/*/{last}.*")
    cut.rename(f"{cut}.tmp").write_bytes(bytes(5000))
    server.start().wait()
    assert len(files(lab.disk)) == 100
    engine = lab.engine()
    assert load(engine, "a", 101) == 100
    store(engine, "a", 101)
    flush(server)
    assert disk_of(server)["queues"][0]["written_bytes"] == engine.chunk_bytes


def test_a_stop_by_signal_finishes_the_writes_first(lab):
    server = lab.server("--disk", lab.disk, "--disk-bandwidth", "1MB")
    store(lab.engine(), "a", 30)
    until(lambda: server.status()["tiers"]["ram"]["chunks"] == 30)
    server.stop()
    assert (len(files(lab.disk)), lab.socket.exists()) == (30, False)


@pytest.mark.fault(2)
def test_a_flipped_byte_is_a_counted_miss(lab):
    server = lab.server("--disk", lab.disk)
    store(engine := lab.engine(), "a", 1)
    flush(server)
    server.clear("ram")
    (path,) = files(lab.disk)
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    assert load(engine, "a", 1) == 0
    assert server.metrics().total("kvtier_tier_errors_total", kind="corrupt") == 1
    until(lambda: not files(lab.disk))


@pytest.mark.fault(9)
def test_the_quota_holds_across_a_restart(lab):
    server = lab.server("--disk", lab.disk, "--disk-size", f"{20 * FILE_BYTES}B")
    for names in ("abc", "def"):
        engine = lab.engine()
        for name in names:
            store(engine, name, 10)
            flush(server)
            assert sum(path.stat().st_size for path in files(lab.disk)) <= 20 * FILE_BYTES
        server.kill()
        server.start().wait()
    assert disk_of(server)["chunks"] == 20
    assert load(lab.engine(), "f", 10) == 10


@pytest.mark.fault(9)
def test_serving_goes_on_when_the_file_system_fills_and_writes_resume(lab):
    lab.tmpfs("1m")
    server = lab.server("--disk", lab.disk, "--disk-size", "1GB")
    (filler := lab.disk / "filler").write_bytes(bytes(1 << 20))
    store(engine := lab.engine(), "a", 4)
    until(lambda: errors(server, "full"))
    assert load(engine, "a", 4) == 4
    flush(server)
    filler.unlink()
    until(lambda: comes_back_from_disk(server, engine, "b"))
    assert not list(lab.disk.rglob("*.tmp"))


@pytest.mark.fault(9)
def test_a_read_only_disk_is_still_read_and_admits_a_failed_clear_and_recovers(lab):
    lab.tmpfs("4m")
    server = lab.server("--disk", lab.disk)
    engine = lab.engine()
    assert comes_back_from_disk(server, engine, "a")
    subprocess.run(["mount", "-o", "remount,ro", lab.disk], check=True)
    store(engine, "b", 2)
    until(lambda: errors(server, "error"))
    server.clear("ram")
    assert load(engine, "a", 2) == 2
    code, body = request(server, "POST", "/clear")
    assert code == 400 and "could not be deleted" in body
    subprocess.run(["mount", "-o", "remount,rw", lab.disk], check=True)
    until(lambda: not files(lab.disk))
    until(lambda: comes_back_from_disk(server, engine, "c"))


def test_disks_share_a_prefix_and_one_that_fails_leaves_the_others_serving(lab):
    one, other = lab.folder / "one", lab.folder / "other"
    (unusable := lab.folder / "a-file").touch()
    server = lab.server("--disk", one, "--disk", unusable, "--disk", other)
    store(engine := lab.engine(), "a", 20)
    flush(server)
    assert files(one) and files(other)
    shutil.rmtree(one)
    one.touch()
    store(engine, "b", 20)
    flush(server)
    server.clear("ram")
    assert load(engine, "b", 20) == 20
    assert [queue["up"] for queue in disk_of(server)["queues"]] == [False, True]
