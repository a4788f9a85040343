"""What a disk or a remote store does, and the threads that it is done on."""

import errno
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvtier.core.io import ChunkRef, Delete, Op, Outcome, Probe, Read, Write

log = logging.getLogger(__name__)

_MOST_THREADS = 48  # started only as needed; the cache bounds what runs at once
_QUIET_SECONDS = 30.0


class Backend(ABC):
    """Every method blocks, may run on several threads at once, and raises on an I/O error."""

    name: str
    secrets: tuple[str, ...] = ()

    @abstractmethod
    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome: ...

    @abstractmethod
    def write(self, refs: list[ChunkRef], pool: memoryview) -> None: ...

    @abstractmethod
    def delete(self, refs: list[ChunkRef]) -> None: ...

    def describe(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return text[:400]


class RemoteBackend(Backend):
    @abstractmethod
    def probe(self, rows: list[list[bytes]], essential: int) -> set[bytes]:
        """Which keys exist. It may stop after a row that lacks one of its first `essential`."""

    @abstractmethod
    def wipe(self) -> None:
        """Delete all of kvtier's entries under our prefix, and nothing else."""


class Runner:
    """Each backend has its own threads, so that one that hangs holds up no other."""

    def __init__(self, backend: Backend, pool: memoryview, done: Callable[[Op], object]) -> None:
        self.backend = backend
        self.last_error = ""
        self._pool = pool
        self._done = done
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "kvtier-io")
        self._quiet_until = 0.0

    def submit(self, op: Op) -> None:
        self._threads.submit(self._run, op)

    def _run(self, op: Op) -> None:
        try:
            self._perform(op)
        except Exception as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            op.outcome = Outcome.FULL if full else Outcome.ERROR
            self._report(self.backend.describe(error))
        if op.outcome is Outcome.CORRUPT:
            self._report("a chunk failed its checksum and is discarded")
        self._done(op)

    def _perform(self, op: Op) -> None:
        backend = self.backend
        if isinstance(op, Read):
            op.outcome = backend.read(op.ref, self._pool)
            if op.outcome is Outcome.CORRUPT and isinstance(backend, RemoteBackend):
                backend.delete([op.ref])  # or it would never be written again
        elif isinstance(op, Probe) and isinstance(backend, RemoteBackend):
            op.found = backend.probe(op.rows, op.essential)
        elif isinstance(op, Write | Delete) and op.evicted:
            backend.delete(op.evicted)
        if isinstance(op, Write):
            backend.write(op.refs, self._pool)

    def _report(self, problem: str) -> None:
        self.last_error = problem
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            log.warning("%r: %r", self.backend.name, problem)
