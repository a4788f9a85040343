"""Real servers on loopback, and prompts whose KV can be checked."""

import http.client
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.stand_in import StandIn, hashes_of
from tests.support import needs
from tests.support.forking import fork
from tests.support.freezing import freeze

FILE_BYTES = 20480  # a stand-in's chunk with its header


@contextmanager
def frozen(server):
    freeze(server)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


class ForkedServer(CacheServer):
    def _spawn(self, variables):
        return fork("tests.support.server_parent", self.command, variables, self.log)


class Lab:
    """Starts servers and engines, and ends them. Its folder is short enough for a socket."""

    def __init__(self, stack):
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-test-")))
        self.socket, self.disk = self.folder / "s.sock", self.folder / "disk"

    def server(self, *flags, ram="8MiB", env=None):
        flags = map(str, ("--ram", ram, *flags))
        server = ForkedServer(*flags, socket=self.socket, log=self.folder / "server.log", env=env)
        self._stack.callback(server.kill)
        return server.start().wait()

    def engine(self, **options):
        return self._stack.enter_context(StandIn(self.socket, **{"blocks": 256} | options))

    def tmpfs(self, size):
        """A small file system of the test's own, at `disk`."""
        needs.mounts()
        self.disk.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", self.disk]
        subprocess.run(command, check=True)
        self._stack.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)


@pytest.fixture
def lab():
    with ExitStack() as stack:
        yield Lab(stack)


def kv_of(engine, name):
    return np.random.default_rng(list(name.encode())).integers(256, size=engine.kv.shape, dtype="B")


def store(engine, name, chunks):
    engine.kv[:] = kv_of(engine, name)
    engine.look_up(prefix_hashes := hashes_of(name, chunks))
    stored = engine.store(prefix_hashes)
    engine.end_request()
    return stored


def load(engine, name, chunks):
    """How many chunks came back. They have to be exact."""
    engine.kv[:] = 0
    prefix_hashes = hashes_of(name, chunks)
    loaded = engine.load(prefix_hashes[: engine.look_up(prefix_hashes).hit])
    engine.end_request()
    blocks = loaded * engine.chunk_blocks
    assert np.array_equal(engine.kv[:, :blocks], kv_of(engine, name)[:, :blocks])
    return loaded


def until(condition):
    wait_until(condition, "the test's condition", timeout=30)


def disk_of(server):
    return server.status()["tiers"]["disk"]


def flush(server):
    until(lambda: not server.status()["pins"] and not disk_of(server)["pending_writes"])


def files(folder):
    return [path for path in folder.glob("kvtier/v1/*/*") if path.is_file()]


def request(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    try:
        connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def command(*arguments):
    return [sys.executable, "-m", "kvtier", *map(str, arguments)]


def kvtier(*arguments, **options):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=60, **options
    )
