"""Services as child processes that never outlive their owner's block.

Entering a `with` block starts a process and waits until it is ready. To start several at once,
use `together`.
"""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from itertools import chain
from pathlib import Path
from typing import Self

from kvtier.errors import UserError
from kvtier.settings import ENV_PREFIX
from kvtier.tools.harness import interrupts
from kvtier.tools.harness.metrics import Metrics

HOST = "127.0.0.1"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Above those that Mooncake picks from, below the kernel's, and from a random one on, so that no
# other process is likely to take a port in the meantime.
_PORTS = range(17_001, 29_000)
_ports = chain(_PORTS[(_first := random.randrange(len(_PORTS))) :], _PORTS[:_first])
_TRACKER_SECONDS = 30
_SETTINGS = (ENV_PREFIX, "DYN_KVBM_", "LMCACHE_")  # the variables that kvtier reads


def free_port() -> int:
    """A free loopback port, and never the same one twice: its user may bind it much later."""
    for port in _ports:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise UserError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on {HOST}")


def find_program(name: str) -> str | None:
    """The program installed beside this Python, or else the one on PATH."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


def require_program(name: str) -> str:
    if path := find_program(name):
        return path
    raise UserError(f"{name} was not found: install it in the environment that kvtier runs in")


def _inherited() -> dict[str, str]:
    """The user's settings may name a production server's disk or remote."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}


def resident_bytes(pid: int, *kinds: str) -> int:
    """Of these kinds: Anon, File or Shmem."""
    with open(f"/proc/{pid}/status") as lines:
        rows = [line.split() for line in lines if line.startswith("Rss")]
    return sum(1024 * int(size) for name, size, _ in rows if name[3:-1] in kinds)


def wait_until(condition: Callable[[], object], what: str, timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise UserError(f"gave up after {timeout:g} s of waiting for {what}")
        time.sleep(0.05)


def _members(leader: int) -> list[int]:
    """The live processes of a session, which also holds children with groups of their own."""
    members = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            state, session, threads = fields[0], int(fields[3]), int(fields[17])
            # A zombie keeps its memory, on a GPU too, until its last thread has ended.
            if session == leader and (state != b"Z" or threads > 1):
                members.append(int(pid))
    return members


def _kill_session(leader: int, name: str) -> None:
    # Python's resource tracker removes the others' files in /dev/shm, and then ends by itself.
    spared_until = time.monotonic() + _TRACKER_SECONDS

    def is_empty() -> bool:
        members = _members(leader)
        for pid in members:
            with suppress(OSError):
                is_tracker = b"resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
                if not is_tracker or time.monotonic() > spared_until:
                    os.kill(pid, signal.SIGKILL)
        return not members

    wait_until(is_empty, f"the processes of {name} to end", 600)


class Process:
    """An HTTP service on loopback, in a session of its own, with its output in `log`."""

    health_path = "/health"

    def __init__(
        self, command: Sequence[str], port: int, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.command, self.log, self.env = list(command), log, dict(env or {})
        self.url = f"http://{HOST}:{port}"
        self.headers: dict[str, str] = {}
        self.after_stop: Callable[[], None] = lambda: None
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            return self.start().wait()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        assert self._child, "the process is not running"
        return self._child.pid

    def pids(self) -> list[int]:
        """Its own and its children's."""
        return _members(self.pid)

    def start(self) -> Self:
        """Start without waiting. A running process is left alone; an ended one starts again."""
        if self._child is None or self._child.poll() is not None:
            self.kill()
            self.log.parent.mkdir(parents=True, exist_ok=True)
            self.log.touch()
            with interrupts.held():
                self._child = self._spawn(_inherited() | self.env)
        return self

    def _spawn(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                self.command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self, timeout: float = 600) -> Self:
        wait_until(self.is_ready, f"{self.url} to be ready: see {self.log}", timeout)
        return self

    def check_alive(self) -> None:
        if self._child and self._child.poll() is not None:
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-40:])
            status = self._child.returncode
            raise UserError(f"{self.log.stem} ended with status {status}. {self.log} ends:\n{tail}")

    def stop(self, grace: float = 15) -> None:
        """Ask the process to end, then kill whatever is left of its session."""
        with interrupts.held():
            try:
                if child := self._child:
                    child.terminate()
                    deadline = time.monotonic() + grace
                    while child.poll() is None and time.monotonic() < deadline:
                        if interrupts.caught() > 1:
                            break
                        time.sleep(0.01)
            finally:
                self.kill()
                self.after_stop()

    def kill(self) -> None:
        """Returns when all of its processes are gone, so that the next engine has the device."""
        with interrupts.held():
            if child := self._child:
                self._child = None
                _kill_session(child.pid, self.log.stem)
                child.wait()

    def call(self, path: str, method: str = "GET", timeout: float = 120) -> str:
        request = urllib.request.Request(self.url + path, headers=self.headers, method=method)
        with _NO_PROXY.open(request, timeout=timeout) as response:
            return str(response.read().decode())

    def post(self, path: str, body: object, timeout: float = 600) -> None:
        headers = self.headers | {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        _NO_PROXY.open(request, timeout=timeout).close()

    def metrics(self) -> Metrics:
        return Metrics(self.call("/metrics"))

    def is_ready(self) -> bool:
        self.check_alive()
        try:
            self.call(self.health_path, timeout=2)
        except (OSError, HTTPException):
            return False
        return True


@contextmanager
def together(*processes: Process, timeout: float = 600) -> Iterator[None]:
    """Run processes that start at the same time and stop in reverse order."""
    with ExitStack() as stack:
        for process in processes:
            stack.callback(process.stop)
            process.start()
        wait_until(lambda: all([p.is_ready() for p in processes]), "start-up", timeout)  # noqa: C419
        yield
