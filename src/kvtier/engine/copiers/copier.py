"""Cuts copies into batches, and runs them on threads that may hang without harm to their caller."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.copiers.base import MAX_BATCH_PAGES, CopyError, Fence, Path
from kvtier.engine.layout import Addresses, Copies

# A quarter of what the server grants a lane, so that two batches wait while two run.
BATCH_BYTES = 64 << 20

Routes = Mapping[int, Sequence[Path]]  # for each page size, the paths that may copy it, best first
IsLocked = Callable[[Addresses], NDArray[np.bool_]]


class _Batch(NamedTuple):
    path: Path
    device: Addresses
    pool: Addresses
    size: int


class Copier:
    """One direction. Batches begin in the order of their submission."""

    def __init__(self, routes: Routes, to_device: bool, overlap: int) -> None:
        self._routes = routes
        self._to_device = to_device
        self._queue: SimpleQueue[tuple[_Batch, Fence, Future[None]] | None] = SimpleQueue()
        self._began = [math.inf] * overlap
        self._threads = [
            # Not an executor's: Python waits for those at exit, and one may hang for good.
            threading.Thread(target=self._run, args=(n,), name="kvtier-copy", daemon=True)
            for n in range(overlap)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def busy_seconds(self) -> float:
        """How long the oldest running batch has taken since its fence passed."""
        return max(0.0, time.monotonic() - min(self._began))

    def submit(self, copies: Copies, fence: Fence, is_locked: IsLocked) -> list[Future[None]]:
        futures = []
        for batch in list(self._batches(copies, is_locked)):  # all of them, or none
            futures.append(Future[None]())
            self._queue.put((batch, fence, futures[-1]))
        return futures

    def stop(self, wait: bool = True) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _batches(self, copies: Copies, is_locked: IsLocked) -> Iterator[_Batch]:
        for size in np.unique(copies.sizes).tolist():
            left = np.flatnonzero(copies.sizes == size)
            for path in self._routes[size]:
                reached = is_locked(copies.pool[left]) | (not path.needs_locked)
                for pages in _capped(left[reached], size):
                    yield _Batch(path, copies.device[pages], copies.pool[pages], size)
                left = left[~reached]
                if not len(left):
                    break
            else:
                raise CopyError("no exact path reaches memory that is not page-locked")

    def _run(self, thread: int) -> None:
        while work := self._queue.get():
            batch, fence, future = work
            if not future.set_running_or_notify_cancel():
                continue
            try:
                # On the host: work that is queued behind a fence can hold up the model's launches.
                fence.wait()
                self._copy(batch, thread)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def _copy(self, batch: _Batch, thread: int) -> None:
        self._began[thread] = time.monotonic()
        try:
            if self._to_device:
                batch.path.load(batch.pool, batch.device, batch.size)
            else:
                batch.path.store(batch.device, batch.pool, batch.size)
        finally:
            self._began[thread] = math.inf


def _capped(pages: Addresses, size: int) -> list[Addresses]:
    most = min(MAX_BATCH_PAGES, math.ceil(BATCH_BYTES / size))
    return np.array_split(pages, math.ceil(len(pages) / most)) if len(pages) else []
