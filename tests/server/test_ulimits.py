import resource
import subprocess
import sys

import pytest

from kvtier.backends import memory, pool
from kvtier.engine.worker import lane
from kvtier.engine.worker import pool as workers_pool
from kvtier.errors import UserError
from kvtier.protocol.limits import shortage
from kvtier.protocol.mapping import map_pool
from kvtier.settings import Settings
from kvtier.tools.doctor import host
from tests.support.servers import command, load, store, until

MIB = 1 << 20


@pytest.fixture
def limit(monkeypatch):
    """Only what kvtier reads: real limits would hit the tests themselves."""
    limits, real = {}, resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind) or real(kind))

    def leave(kind, flag, size):
        limits[kind] = (2**60, 2**60)
        used = 0 if flag == "-f" else 2**60 - memory.left_under(flag)
        limits[kind] = (used + size, used + size)

    return leave


@pytest.mark.fault(8)
@pytest.mark.parametrize(
    ("kind", "flag"),
    [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d"), (resource.RLIMIT_FSIZE, "-f")],
)
def test_the_server_and_the_doctor_state_a_limit_that_is_too_low(lab, limit, kind, flag):
    limit(kind, flag, 100 * MIB)
    message = rf"needs? \d+ bytes .* ulimit {flag} \d+ leaves \d+ .* Raise"
    with pytest.raises(UserError, match=message):
        pool.affordable_size(200 * MIB)
    with pytest.raises(UserError, match=message):
        list(host.memory(Settings(ram=200 * MIB, socket=str(lab.socket))))


def test_the_default_size_fits_the_limits(limit):
    limit(resource.RLIMIT_AS, "-v", 400 * MIB)
    assert 90 * MIB < pool.affordable_size(None) < 110 * MIB
    limit(resource.RLIMIT_FSIZE, "-f", 8 * MIB)
    assert pool.affordable_size(None) == 8 * MIB


@pytest.mark.fault(8)
@pytest.mark.parametrize(
    ("limits", "ram", "message"),
    [
        ("-v 1000000", "2GB", "ulimit -v 1000000 leaves"),
        ("-v 1000000 -s 1000000", "8MiB", "Cannot start a thread, under ulimit -v 1000000"),
    ],
)
def test_a_real_limit_is_refused_in_one_line(lab, limits, ram, message):
    serve = command("serve", "--ram", ram, "--socket", lab.socket, "--http-port", 0)
    shell = ["bash", "-c", f'ulimit {limits} && exec "$@"', "bash", *serve]
    result = subprocess.run(shell, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and message in line


def test_a_bug_is_not_taken_for_a_limit():
    assert "Out of memory, under ulimit -v" in shortage(MemoryError())
    assert not any(map(shortage, [RuntimeError("a bug"), FileNotFoundError(), ImportError("x")]))


def test_a_worker_that_cannot_map_the_pool_says_so_once_and_recovers(lab, monkeypatch, caplog):
    def without_room(fd, size):
        tries.append(size)
        return map_pool(-1, sys.maxsize // 2)

    server, tries = lab.server(), []
    monkeypatch.setattr(lane, "_MAP_AGAIN_SECONDS", 0.15)
    with monkeypatch.context() as patch:
        patch.setattr(workers_pool, "map_pool", without_room)
        engine = lab.engine()
        until(lambda: len(tries) >= 6)
        until(lambda: any("ulimit -v" in each["trouble"] for each in server.status()["engines"]))
    complaints = [record for record in caplog.records if record.levelname == "ERROR"]
    assert len(complaints) == 2, "one for each lane"
    assert all("cannot map" in each.message and not each.exc_info for each in complaints)
    until(lambda: store(engine, "a", 2) == load(engine, "a", 2) == 2)
