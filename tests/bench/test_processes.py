import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvtier.errors import UserError
from kvtier.tools.harness.metrics import Metrics
from kvtier.tools.harness.processes import Process, free_port, together, wait_until
from kvtier.tools.harness.server import CacheServer


def web_server(folder: Path) -> Process:
    """A server with a child that SIGTERM does not reach."""
    port = free_port()
    (folder / "health").touch()
    script = 'cd "$0"; sleep 600 & echo $! > child; exec "$1" -m http.server -b 127.0.0.1 "$2"'
    command = ["sh", "-c", script, str(folder), sys.executable, str(port)]
    return Process(command, port, folder / "web.log")


def wait_for_child_to_end(folder: Path) -> None:
    def has_ended() -> bool:
        try:
            return not Path("/proc", (folder / "child").read_text().strip(), "maps").read_bytes()
        except OSError:
            return True

    wait_until(has_ended, "the child to end", timeout=20)


def test_children_end_with_the_block(tmp_path):
    with web_server(tmp_path) as server:
        assert server.call("/child").strip().isdigit()
    wait_for_child_to_end(tmp_path)


def test_a_killed_process_starts_again_at_the_same_address(tmp_path):
    with web_server(tmp_path) as server:
        server.kill()
        with pytest.raises(OSError):
            server.call("/health")
        assert server.start().wait().call("/health") == ""


def test_a_death_at_start_shows_the_log_and_ends_the_others(tmp_path):
    script = f"until [ -s {tmp_path}/child ]; do sleep 0.05; done; echo out of cheese; exit 3"
    doomed = Process(["sh", "-c", script], free_port(), tmp_path / "doomed.log")
    with (
        pytest.raises(UserError, match=r"(?s)status 3.*out of cheese"),
        together(web_server(tmp_path), doomed),
    ):
        pass
    wait_for_child_to_end(tmp_path)


def test_a_killed_process_leaves_no_shared_memory(tmp_path):
    script = "from multiprocessing.shared_memory import SharedMemory; import time; "
    script += "memory = SharedMemory(create=True, size=1); print(memory.name); time.sleep(600)"
    log = tmp_path / "log"
    process = Process([sys.executable, "-uc", script], free_port(), log).start()
    try:
        wait_until(lambda: log.read_text().endswith("\n"), "the memory's name")
        memory = Path("/dev/shm", log.read_text().strip())
        assert memory.exists()
    finally:
        process.kill()
    assert not memory.exists()


def test_no_setting_of_the_users_reaches_a_child(tmp_path, monkeypatch):
    for name in ("KVTIER_REMOTE", "DYN_KVBM_DISK_CACHE_DIR", "LMCACHE_CONFIG_FILE", "KEPT"):
        monkeypatch.setenv(name, "the user's")
    log, command = tmp_path / "log", ["sh", "-c", "env; echo the end"]
    process = Process(command, free_port(), log, {"LMCACHE_TRACK_USAGE": "false"}).start()
    wait_until(lambda: log.read_text().endswith("the end\n"), "the variables")
    process.kill()
    lines = log.read_text().splitlines()
    assert [line for line in lines if line.endswith("the user's")] == ["KEPT=the user's"]
    assert "LMCACHE_TRACK_USAGE=false" in lines


def test_metrics_sum_over_other_labels():
    metrics = Metrics(
        't_total{e="a",s="ram"} 1\nt_total{e="b",s="ram"} 2\nt_total{e="a",s="x"} 4\n'
    )
    assert metrics.by("t_total", "s") == {"ram": 3, "x": 4}
    assert metrics.total("t_total", e="a") == 5


def test_waiting_for_an_engine_in_trouble_fails_with_its_reason(tmp_path):
    server = CacheServer(socket=tmp_path / "socket", log=tmp_path / "log")
    engine = SimpleNamespace(ready=False, trouble="no such layout")
    server.state = lambda: SimpleNamespace(engines=[engine])
    with pytest.raises(UserError, match="without the cache: no such layout"):
        server.wait_for_engines()
