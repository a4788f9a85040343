import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from kvtier.engine.autostart import ensure_server, with_socket
from kvtier.engine.transfer import Load
from kvtier.errors import UserError
from kvtier.protocol import Command
from kvtier.protocol.client import ask
from kvtier.settings import Settings
from kvtier.tools.harness.stand_in import hashes_of
from tests.support.servers import flush, kvtier, load, store, until

STOPS_IN_A_STORE = """
import os, signal, sys, time
from kvtier.tools.harness.stand_in import StandIn, hashes_of
from kvtier.engine.layout import Layout
engine = StandIn(sys.argv[1])
Layout.plan = lambda *_: (os.kill(os.getpid(), signal.SIGSTOP), time.sleep(60))
engine.store(hashes_of("a", 8))
"""


@pytest.fixture
def pools_held():
    """The pools that this process has come to hold since the test began."""
    before = pools()
    return lambda: pools() - before


def pools():
    mapped = Path("/proc/self/maps").read_text().splitlines()
    found = {line.split()[4] for line in mapped if "kvtier-pool" in line}
    for fd in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # a lane has just closed it
            if "kvtier-pool" in os.readlink(fd):
                found.add(str(fd.stat().st_ino))
    return found


def caches_again(engine, name):
    engine.client.poll()
    return engine.client.usable and store(engine, name, 2) == load(engine, name, 2) == 2


@pytest.mark.fault(5)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_load_ends_when_the_server_dies_or_freezes_and_caching_resumes(lab, number):
    server = lab.server("--disk", lab.disk)
    store(engine := lab.engine(), "a", 100)
    flush(server)
    server.kill()
    server = lab.server("--disk", lab.disk, "--disk-bandwidth", "100kB")
    engine = lab.engine()
    engine.shard.start([Load(1000, 0, engine.copies(hashes_of("a", 100), None))])
    until(lambda: server.status()["tiers"]["ram"]["chunks"])
    os.kill(server.pid, number)
    finished = []
    until(lambda: finished.extend(engine.shard.take_finished()) or finished)
    assert finished[0].missing
    if number == signal.SIGSTOP:
        os.kill(server.pid, signal.SIGCONT)
    else:
        server.kill()
        server.start().wait()
    until(lambda: caches_again(engine, "b"))
    until(lambda: server.status()["pins"] == server.status()["tickets"] == 0)


@pytest.mark.fault(5)
def test_a_paused_engine_keeps_its_slots_and_a_killed_one_gives_them_back(lab):
    server = lab.server()
    with subprocess.Popen([sys.executable, "-c", STOPS_IN_A_STORE, lab.socket]) as engine:
        try:
            os.waitpid(engine.pid, os.WUNTRACED)
            assert server.status()["pins"] == 8
        finally:
            engine.kill()
    until(lambda: server.status()["pins"] == 0)
    assert load(lab.engine(), "a", 8) == 0


@pytest.mark.fault(8)
def test_twenty_killed_servers_leave_no_pool_behind(lab, pools_held):
    server, engine = lab.server(), lab.engine()
    for _ in range(20):
        server.kill()
        until(lambda: not caches_again(engine, "a") and not pools_held())
        server.start().wait()
        until(lambda: caches_again(engine, "a"))
        assert len(pools_held()) == 1


@pytest.mark.fault(16)
def test_four_ranks_share_one_pool_of_the_size_given(lab, pools_held):
    server = lab.server(ram="16MiB")
    for rank in range(4):
        lab.engine(name=f"rank {rank}")
    assert len(pools_held()) == 1
    assert server.status()["tiers"]["ram"]["capacity_bytes"] == 16 << 20


def test_a_second_server_takes_neither_the_socket_nor_the_disk(lab):
    lab.server("--disk", lab.disk)
    for flags in (["--socket", lab.socket], ["--socket", lab.folder / "2", "--disk", lab.disk]):
        result = kvtier("serve", "--ram", "8MiB", "--http-port", 0, *flags)
        assert result.returncode == 2 and "Another kvtier server" in result.stderr
    assert caches_again(lab.engine(), "a")


def private(lab, **settings):
    return Settings(**{"socket": str(lab.socket), "ram": 8 << 20, "http_port": 0} | settings)


def test_ranks_elect_one_private_server_that_ends_after_the_last(lab):
    with ThreadPoolExecutor(4) as threads:
        *others, last = threads.map(ensure_server, [private(lab)] * 4)
    for connection in others:
        connection.close()
    with last, lab.engine() as engine:
        assert caches_again(engine, "a")
    until(lambda: not lab.socket.exists())


def test_a_private_server_starts_while_the_last_one_finishes_its_writes(lab):
    settings = private(lab, disk=(str(lab.disk),), disk_bandwidth=100_000)
    with ensure_server(settings), lab.engine() as engine:
        store(engine, "a", 20)
    until(lambda: not lab.socket.exists())
    with ensure_server(settings):
        assert ask(settings.socket, Command("status"))["tiers"]["disk"]["chunks"] == 20
    until(lambda: not lab.socket.exists())


@pytest.mark.fault(8)
def test_a_pool_beyond_memory_is_refused_with_bytes_needed_and_available(lab):
    with pytest.raises(UserError, match=r"needs \d+ bytes .* has \d+ .* available"):
        ensure_server(private(lab, ram=10**15))


def test_launches_share_a_private_server_only_if_they_share_a_disk():
    def sockets(**settings):
        return {with_socket(Settings(**settings), launch).socket for launch in "ab"}

    assert (len(sockets()), len(sockets(disk=("/d",)))) == (2, 1)
    assert with_socket(Settings(socket="/s"), "a") == Settings(socket="/s")
