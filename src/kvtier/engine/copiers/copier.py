"""Cuts copies into batches, and runs them on threads that may hang without harm to their caller."""

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.copiers.base import MAX_BATCH_PAGES, CopyError, Device, Fence, Path
from kvtier.engine.layout import Addresses, Copies

Routes = Mapping[int, Sequence[Path]]  # for each page size, the paths that may copy it, best first


class Memory(Protocol):
    """The host's side of the copies."""

    locking: threading.Lock  # no part is page-locked under a copy that began without that

    def is_locked(self, addresses: Addresses) -> NDArray[np.bool_]: ...


class _Batch(NamedTuple):
    path: Path
    device: Addresses
    pool: Addresses
    size: int
    guard: AbstractContextManager[object]


class Copier:
    """One direction. Batches begin in the order of their submission."""

    def __init__(self, device: Device, routes: Routes, to_device: bool) -> None:
        self.batch_bytes = device.batch_bytes
        self.threads = device.overlap if to_device else device.store_overlap
        self._routes = routes
        self._to_device = to_device
        self._queue: SimpleQueue[tuple[_Batch, Fence, Future[None]] | None] = SimpleQueue()
        self._began = [math.inf] * self.threads
        self._threads = [
            # Not an executor's: Python waits for those at exit, and one may hang for good.
            threading.Thread(target=self._run, args=(n,), name="kvtier-copy", daemon=True)
            for n in range(self.threads)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def busy_seconds(self) -> float:
        """How long the oldest running batch has taken since its fence passed."""
        return max(0.0, time.monotonic() - min(self._began))

    def submit(self, copies: Copies, fence: Fence, memory: Memory) -> list[Future[None]]:
        futures = []
        for batch in list(self._batches(copies, memory)):  # all of them, or none
            future = Future[None]()
            self._queue.put((batch, fence, future))
            futures.append(future)
        return futures

    def stop(self, wait: bool = True) -> None:
        for _ in self._threads:
            self._queue.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _batches(self, copies: Copies, memory: Memory) -> Iterator[_Batch]:
        device, pool, sizes = copies
        locked = memory.is_locked(pool)
        for size, paths in self._routes.items():
            fast, slow = (sizes == size) & locked, (sizes == size) & ~locked
            yield from self._capped(_Batch(paths[0], device[fast], pool[fast], size, nullcontext()))
            if slow.any():
                path = next((each for each in paths if not each.needs_locked), None)
                if path is None:
                    raise CopyError("no exact path reaches memory that is not page-locked")
                yield from self._capped(
                    _Batch(path, device[slow], pool[slow], size, memory.locking)
                )

    def _capped(self, batch: _Batch) -> Iterator[_Batch]:
        most = min(MAX_BATCH_PAGES, math.ceil(self.batch_bytes / batch.size))
        for start in range(0, len(batch.pool), most):
            pages = slice(start, start + most)
            yield batch._replace(device=batch.device[pages], pool=batch.pool[pages])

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
            with batch.guard:
                if self._to_device:
                    batch.path.load(batch.pool, batch.device, batch.size)
                else:
                    batch.path.store(batch.device, batch.pool, batch.size)
        finally:
            self._began[thread] = math.inf
