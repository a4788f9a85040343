"""Runs a remote back end in a process of its own, which maps the pool.

So a thread that the kernel never lets go, a library that crashes or holds the GIL, and a long
listing cannot reach the server. The process ends when its socket to the server closes.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn

from kvtier.backends.base import RemoteBackend, RunawayError
from kvtier.backends.threads import populate_in_background
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.protocol.mapping import map_pool

_MAIN = f"import sys, {__name__} as main; main.serve(*map(int, sys.argv[1:]))"
_CLOSING_SECONDS = 2


class Isolated(RemoteBackend):
    """The calls' `pool` has to be the one that was attached."""

    def __init__(self, name: str, make: Callable[..., RemoteBackend], small_reads: int = 0) -> None:
        self.name = name
        self.small_reads = small_reads
        self._make = make
        self._pool_fd = -1
        self._child: _Child | None = None
        self._starting = threading.Lock()

    def attach(self, fd: int, pool: memoryview) -> None:
        self._pool_fd = fd

    def close(self) -> None:
        if self._child:
            self._child.close()

    def check(self) -> None:
        self._call("check")

    def probe(self, rows: list[list[bytes]], essential: int, tenant: bytes = b"") -> Any:
        return self._call("probe", rows=rows, essential=essential, tenant=tenant)

    def renew(self, rows: list[list[ChunkRef]]) -> Any:
        return self._call("renew", rows=rows)

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        return Outcome(self._call("read", ref=ref, pool=None))

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        self._call("write", refs=refs, pool=None, stored=stored)

    def delete(self, refs: list[ChunkRef]) -> None:
        self._call("delete", refs=refs)

    def wipe(self) -> None:
        self._call("wipe")

    def erase(self, tenant: bytes) -> int:
        return int(self._call("erase", tenant=tenant))

    def expire(self, seconds: float) -> None:
        self._call("expire", seconds=seconds)

    def tidy(self) -> None:
        self._call("tidy")

    def advice(self) -> Any:
        return self._call("advice")

    def _call(self, method: str, **arguments: Any) -> Any:
        with self._starting:
            if self._child is None or self._child.has_ended:
                state = self._child.state if self._child else {}
                self._child = _Child(self._make, state, self._pool_fd)
            child = self._child
        return child.call(method, arguments)


class _Child:
    """Each call has a connection to itself, and a thread at its other end."""

    def __init__(
        self, make: Callable[..., RemoteBackend], state: dict[str, Any], pool_fd: int
    ) -> None:
        self._control, theirs = Pipe()
        with theirs:
            fds = [fd for fd in (theirs.fileno(), pool_fd) if fd >= 0]
            command = [sys.executable, "-P", "-c", _MAIN, *map(str, fds)]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds)
        self._control.send(partial(make, **state))
        self.state = state
        self._runaway: RunawayError | None = None
        self._idle: list[Connection] = []
        self._connecting = threading.Lock()
        self.has_ended = False

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        connection = self._connection()
        try:
            connection.send((method, arguments))
            result, error, state = connection.recv()
        except (OSError, EOFError):
            raise self._reap() from None
        self._idle.append(connection)
        self.state = self.state | state
        if isinstance(error, RunawayError):
            self._runaway = error
            self._kill()
        if error:
            raise error
        return result

    def close(self) -> None:
        self._control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)

    def _connection(self) -> Connection:
        with self._connecting:
            if self._idle:
                return self._idle.pop()
            ours, theirs = Pipe()
            with theirs, contextlib.suppress(ConnectionError):  # then the call fails too
                send_handle(self._control, theirs.fileno(), self._process.pid)
            return ours

    def _reap(self) -> ConnectionError:
        status = self._kill()
        return ConnectionError(self._runaway or f"its client's process ended with status {status}")

    def _kill(self) -> int:
        """The caller's slot is reused once this returns, so it waits however long that takes."""
        self.has_ended = True
        self._process.kill()
        return self._process.wait()


def serve(control_fd: int, pool_fd: int | None = None) -> NoReturn:
    # A terminal and systemd signal all of a server's processes, but it has writes to finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s kvtier %(levelname)s %(message)s")
    control, pool = Connection(control_fd), memoryview(b"")
    backend: RemoteBackend = control.recv()()
    if pool_fd is not None:
        mapping, address = map_pool(pool_fd, os.fstat(pool_fd).st_size)
        pool = memoryview(mapping)
        populate_in_background(address, len(pool))
        backend.attach(pool_fd, pool)
    try:
        while True:
            _start(_answer, Connection(recv_handle(control)), backend, pool)
    except (EOFError, ConnectionError):
        signal.alarm(_CLOSING_SECONDS)
        backend.close()
    os._exit(0)


def _answer(connection: Connection, backend: RemoteBackend, pool: memoryview) -> None:
    with connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            if "pool" in arguments:
                arguments["pool"] = pool
            try:
                result = getattr(backend, method)(**arguments)
            except Exception as error:
                connection.send((None, error, backend.state()))
            else:
                connection.send((result, None, backend.state()))


def _start(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
