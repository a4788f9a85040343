"""Faults that pass, on a real server with real files."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import stat
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from kvtier import protocol
from kvtier.backends.disk import Disk
from kvtier.backends.folder import DiskInUseError
from kvtier.protocol.client import Client
from kvtier.protocol.geometry import Group
from kvtier.server import lag
from kvtier.tools.bench import empty_files
from kvtier.tools.harness.stand_in import hashes_of
from tests.support.servers import disk_of, files, flush, kvtier, load, request, store, until


def errors(server, kind):
    return sum(queue["errors"][kind] for queue in disk_of(server)["queues"])


def only_on_disk(lab, *flags):
    server = lab.server("--disk", lab.disk, *flags)
    store(engine := lab.engine(), "a", 12)
    server.clear("ram")
    return server, engine


@contextmanager
def stalled(paths):
    """While a file has a write lease, every `open` of it blocks."""
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with ExitStack() as stack:
            for path in paths:
                file = stack.enter_context(path.open("r+b"))
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield
    finally:
        signal.signal(signal.SIGIO, handler)


@pytest.mark.fault(19)
def test_reads_that_stall_past_their_deadline_lose_no_file(lab):
    server, engine = only_on_disk(lab, "--timeout", "0.3")
    with stalled(files(lab.disk)):
        assert load(engine, "a", 12) == 0
        until(lambda: errors(server, "timeout") >= 6)
        assert "did not answer" in disk_of(server)["queues"][0]["last_error"]
    until(lambda: load(engine, "a", 12) == 12)
    assert len(files(lab.disk)) == disk_of(server)["chunks"] == 12


@pytest.mark.fault(19)
def test_a_server_that_is_stopped_in_mid_read_times_nothing_out(lab):
    server, engine = only_on_disk(lab, "--timeout", "1", "--disk-bandwidth", "200kB")
    engine.look_up(hashes_of("a", 12))
    os.kill(server.pid, signal.SIGSTOP)
    time.sleep(1.5)
    os.kill(server.pid, signal.SIGCONT)
    assert load(engine, "a", 12) == 12
    assert (errors(server, "timeout"), len(files(lab.disk))) == (0, 12)


@pytest.mark.fault(19)
def test_running_out_of_descriptors_loses_no_file(lab):
    server, engine = only_on_disk(lab)
    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert load(engine, "a", 12) == 0
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
    until(lambda: load(engine, "a", 12) == 12)
    assert errors(server, "error") and len(files(lab.disk)) == 12


@pytest.mark.fault(21)
@pytest.mark.parametrize("folder", ["", "kvtier", "kvtier/v1"])
def test_a_deleted_folder_is_made_again(lab, folder):
    server, engine = only_on_disk(lab)
    shutil.rmtree(lab.disk / folder)

    def written():
        store(engine, "b", 4)
        return len(files(lab.disk)) == 4

    until(written)
    flush(server)
    server.clear("ram")
    assert (load(engine, "a", 12), load(engine, "b", 4)) == (0, 4)
    assert disk_of(server)["queues"][0]["up"]
    with pytest.raises(DiskInUseError), pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvtier.backends.folder._PREDECESSOR_SECONDS", 0)
        Disk(str(lab.disk))


@pytest.mark.fault(21)
def test_a_symlinked_folder_is_made_again_and_is_up_without_more_traffic(lab):
    (target := lab.folder / "target").mkdir()
    lab.disk.symlink_to(target)
    server, engine = only_on_disk(lab)
    shutil.rmtree(target)
    store(engine, "b", 1)
    until(lambda: errors(server, "error") and disk_of(server)["queues"][0]["up"])
    engine.look_up(hashes_of("a", 12), "request")
    engine.client.send(protocol.Started(engine.ticket, {"computed": 100}))
    until(lambda: server.status()["missed_tokens"]["lost with its disk"] == 100)


@pytest.mark.fault(21)
def test_a_bind_mount_from_the_same_file_system_counts_as_a_mount(lab):
    lab.tmpfs("1m")
    source, point = lab.disk / "source", lab.disk / "point"
    source.mkdir(), point.mkdir()
    subprocess.run(["mount", "--bind", source, point], check=True)
    with closing(Disk(str(point / "kv"))) as disk:
        subprocess.run(["umount", "--lazy", point], check=True)
        with pytest.raises(OSError, match="no longer mounted"):
            disk.check()
    assert not list(point.iterdir())


def test_a_clear_of_two_tiers_is_refused_rather_than_half_done(lab):
    server, _ = only_on_disk(lab)
    assert request(server, "POST", "/clear?tier=disk&tier=ram")[0] == 400
    done = kvtier("clear", "--socket", lab.socket, "--tier", "ram", "--tier", "disk")
    assert done.returncode and "one tier" in done.stderr and len(files(lab.disk)) == 12


@pytest.mark.fault(21)
def test_an_unmounted_disk_leaves_its_mount_point_empty_and_serves_again_when_it_is_back(lab):
    lab.tmpfs("4m")
    (elsewhere := lab.folder / "elsewhere").mkdir()
    subprocess.run(["mount", "--bind", lab.disk, elsewhere], check=True)
    try:
        server = lab.server("--disk", lab.disk / "kv")
        store(engine := lab.engine(), "a", 12)
        server.clear("ram")
        subprocess.run(["umount", "--lazy", lab.disk], check=True)
        store(engine, "b", 4)
        until(lambda: "no longer mounted" in disk_of(server)["queues"][0]["last_error"])
        assert not list(lab.disk.iterdir()) and disk_of(server)["chunks"] == 0
    finally:
        subprocess.run(["mount", "--bind", elsewhere, lab.disk], check=True)
        subprocess.run(["umount", elsewhere], check=True)
    until(lambda: load(engine, "a", 12) == 12)


@pytest.mark.fault(21)
def test_with_prefix_placement_each_prompt_is_on_one_disk(lab):
    disks = [lab.folder / name for name in "wxyz"]
    server = lab.server(*(f"--disk={disk}" for disk in disks), "--disk-placement", "Prefix")
    engine = lab.engine()
    for name in "abcdefgh":
        store(engine, name, 10)
        flush(server)
    server.clear("ram")
    shutil.rmtree(disks[0])
    assert sorted(load(engine, name, 10) for name in "abcdefgh") == [0] * 2 + [10] * 6


@pytest.mark.fault(22)
def test_a_second_machine_on_the_same_nfs_directory_is_refused(tmp_path, monkeypatch):
    def as_on_nfs(fd, operation, flock=fcntl.flock):
        """As flock(2) tells of it. A folder's lock never leaves its machine."""
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            return
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    monkeypatch.setattr("kvtier.backends.folder._PREDECESSOR_SECONDS", 0)
    with closing(Disk(str(tmp_path))), pytest.raises(DiskInUseError, match="one that shares it"):
        Disk(str(tmp_path))
    Disk(str(tmp_path)).close()


@pytest.mark.fault(22)
def test_a_server_of_the_first_release_keeps_this_one_out(tmp_path, monkeypatch):
    (tmp_path / "kvtier").mkdir()
    theirs = os.open(tmp_path / "kvtier", os.O_RDONLY)
    fcntl.flock(theirs, fcntl.LOCK_EX)
    monkeypatch.setattr("kvtier.backends.folder._PREDECESSOR_SECONDS", 0)
    with pytest.raises(DiskInUseError):
        Disk(str(tmp_path))
    os.close(theirs)


def test_the_default_quota_counts_the_recovered_files_as_free_space(lab):
    lab.tmpfs("4m")
    server = lab.server("--disk", lab.disk)
    quota = disk_of(server)["capacity_bytes"]
    store(lab.engine(), "a", 100)
    flush(server)
    server.kill()
    server.start().wait()
    until(lambda: not disk_of(server)["recovering"])
    assert (disk_of(server)["capacity_bytes"], disk_of(server)["chunks"]) == (quota, 100)


@pytest.mark.fault(11)
def test_a_clear_that_kill_9_cuts_short_is_whole_and_the_next_server_frees_the_space(lab):
    server, _ = only_on_disk(lab)
    server.kill()
    (notes := files(lab.disk)[0].with_name("notes.txt")).touch()
    with closing(Disk(str(lab.disk))) as disk:
        disk.wipe()
    server.start().wait()
    assert load(lab.engine(), "a", 12) == 0
    until(lambda: [path.name for path in lab.disk.glob("kvtier/*/*/*")] == [notes.name])


@pytest.mark.fault(18)
def test_a_server_answers_while_it_recovers_and_then_has_every_file(lab):
    server, _ = only_on_disk(lab, "--disk-size", "1TB")
    server.kill()
    empty_files.create([lab.disk], [bytes([shard]) * 8 for shard in range(8)], 30_000)
    server.start().wait()
    engine = lab.engine()
    assert store(engine, "b", 4) == load(engine, "b", 4) == 4
    empty_files.wait_for_recovery(server, 30_012)
    assert load(engine, "a", 12) == 12
    assert server.metrics().total("kvtier_disk_recovering") == 0


@pytest.mark.fault(18)
def test_the_status_of_many_engines_grows_with_their_number_and_forgets_none(lab):
    server, clients = lab.server(), []
    shard = protocol.GroupShard(bytes(8), 4096)
    for name in map(str, range(300)):
        fields = name, name, "model", "kv_both", {"weights": name}, (Group(256),), 1
        for hello in (protocol.SchedulerHello(*fields), protocol.WorkerHello(name, 0, (shard,))):
            clients.append(Client(str(lab.socket), hello))
            clients[-1].stay_connected()
    try:
        until(lambda: server.metrics().total("kvtier_engine_ready") == 300)
        differences = [engine["differs_from"] for engine in server.status()["engines"]]
        assert all(0 < len(each) <= 16 for each in differences)
        assert differences[0]["1"] == ["weights"]
    finally:
        for client in clients:
            client.close()


def test_a_step_lasts_from_one_wait_of_the_loop_to_the_next(monkeypatch):
    times = iter([0, 0.004, 10, 10.2, 20])  # the waits end at 10 and 20
    monkeypatch.setattr(lag, "time", SimpleNamespace(monotonic=times.__next__))
    with lag.TimedSelector() as selector:
        selector.select(0)
        selector.select(0)
    loop = selector.status()
    assert (loop.steps, loop.longest_seconds) == (2, pytest.approx(0.2))
    assert [loop.buckets[bound] for bound in ("0.003", "0.005", "0.1", "0.25")] == [0, 1, 1, 2]


def test_the_steps_are_served_as_a_histogram(lab):
    metrics = lab.server().metrics()
    buckets = metrics.by("kvtier_loop_lag_seconds_bucket", "le")
    assert list(buckets.values()) == sorted(buckets.values())
    assert buckets["+Inf"] == metrics.total("kvtier_loop_lag_seconds_count") > 0


def test_health_fails_while_no_engine_can_join(lab):
    server = lab.server()
    (stranger := lab.folder / "stranger").touch()
    stranger.rename(lab.socket)
    until(lambda: request(server, "GET", "/health")[0] == 503)
    lab.socket.unlink()
    until(lambda: request(server, "GET", "/health")[0] == 200)
