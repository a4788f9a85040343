"""Runs the cache's operations on a back end."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvtier.backends import unlabelled
from kvtier.backends.base import (
    FULL_ERRORS,
    Backend,
    LocalBackend,
    LostError,
    RefusedError,
    RemoteBackend,
    UndeletedError,
)
from kvtier.core.tiers.ops import (
    Check,
    Delete,
    Op,
    Outcome,
    Probe,
    Purge,
    Read,
    Renew,
    Scan,
    Wipe,
    Write,
)

log = logging.getLogger(__name__)

_MOST_THREADS = 64  # started only as needed; the cache bounds what runs at once
_QUIET_SECONDS = 30.0
_Result = TypeVar("_Result")


class Runner:
    """Each back end has its own threads, so that one that hangs holds up no other."""

    def __init__(self, backend: Backend, pool: memoryview, done: Callable[[Op], object]) -> None:
        self.backend = backend
        self.last_error = ""
        self._pool = pool
        self._done = done
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "kvtier-io")
        self._quiet_until = 0.0

    def submit(self, op: Op) -> None:
        try:
            self._threads.submit(self._run, op)
        except RuntimeError as error:  # no thread could start: it waits for one that is there
            self.report(self.backend.describe(error))

    def call(self, work: Callable[[], _Result]) -> Future[_Result]:
        """For what the cache does not know of."""
        return self._threads.submit(work)

    def _run(self, op: Op) -> None:
        try:
            self._perform(op)
        except Exception as error:
            op.outcome = _outcome_of(error)
            self.report(self.backend.describe(error))
        if op.outcome is Outcome.CORRUPT:
            self.report("a chunk failed its checksum")
        self._done(op)

    def _perform(self, op: Op) -> None:
        backend = self.backend
        match op:
            case Read() if isinstance(backend, RemoteBackend):
                op.outcome = unlabelled.read(backend, op, self._pool)
            case Read():
                op.outcome = backend.read(op.ref, self._pool)
            case Write():
                self._delete(op)
                backend.write(op.refs, self._pool, op.stored)
            case Delete():
                self._delete(op)
                op.outcome = Outcome.ERROR if op.undeleted else Outcome.OK
            case Check():
                backend.check()
            case Wipe():
                backend.wipe()
            case Probe() if isinstance(backend, RemoteBackend):
                op.found = unlabelled.probe(backend, op)
            case Renew() if isinstance(backend, RemoteBackend):
                op.missing = backend.renew(op.rows)
            case Scan(cursor=int(cursor)) if isinstance(backend, LocalBackend):
                op.found, op.cursor = backend.scan(cursor)
            case Purge() if isinstance(backend, LocalBackend):
                backend.purge()

    def _delete(self, op: Delete) -> None:
        if op.evicted:
            op.undeleted = op.evicted
            try:
                self.backend.delete(op.evicted)
                op.undeleted = []
            except UndeletedError as error:
                op.undeleted = error.refs
                self.report(self.backend.describe(error))

    def report(self, problem: str) -> None:
        self.last_error = problem
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            log.warning("%r: %r", self.backend.name, problem)


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, LostError):
        return Outcome.LOST
    if isinstance(error, RefusedError):
        return Outcome.REFUSED
    if isinstance(error, OSError) and error.errno in FULL_ERRORS:
        return Outcome.FULL
    return Outcome.ERROR
