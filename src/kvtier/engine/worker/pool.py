"""The server's pool as a worker sees it: mapped once for both lanes, and page-locked."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.copiers.base import CopyError, Device
from kvtier.engine.layout import Addresses
from kvtier.protocol import Welcome
from kvtier.protocol.limits import describe_limits
from kvtier.protocol.mapping import map_pool

log = logging.getLogger(__name__)


class MappingError(Exception):
    """This process has no room for the pool."""


class MappedPool:
    """Locking and unlocking hold up every call to the driver, so they go a segment at a time."""

    def __init__(self, fd: int, welcome: Welcome, device: Device) -> None:
        self.generation = welcome.generation
        self.users = 0
        self._device = device
        self._size, self._segment_bytes = welcome.pool_bytes, welcome.segment_bytes
        try:
            self._mapping, self.address = map_pool(fd, self._size)
        except OSError as error:
            raise MappingError(
                f"cannot map a pool of {self._size} bytes: {error.strerror}, under "
                f"{describe_limits('-v', '-n')}. Raise the engine's limits, or lower ram"
            ) from None
        self._untried = list(range(math.ceil(self._size / self._segment_bytes)))
        self._locked = np.zeros(len(self._untried), bool)
        self.locking = threading.Lock()

    @property
    def is_locked_anywhere(self) -> bool:
        return bool(self._locked.any())

    def is_locked(self, addresses: Addresses) -> NDArray[np.bool_]:
        return self._locked[(addresses - self.address) // self._segment_bytes]

    def lock(self, throttled: bool) -> None:
        failures = []
        while self._untried:
            with _pausing_after(throttled), self.locking:
                try:
                    self._lock_next()
                except CopyError as error:
                    failures.append(error)
        if failures:
            log.warning(
                "kvtier: %d of the pool's %d segments are not page-locked, and copy slowly: %s. "
                "Lower ram, or leave the GPU more free memory.",
                *(len(failures), len(self._locked), failures[0]),
            )

    def close(self, throttled: bool) -> None:
        """No copy may be using it."""
        with self.locking:
            self._untried.clear()
        for segment in np.flatnonzero(self._locked).tolist():
            with _pausing_after(throttled), contextlib.suppress(CopyError):
                self._device.unlock(self.address + segment * self._segment_bytes)
        self._mapping.close()

    def _lock_next(self) -> None:
        if self._untried:
            segment = self._untried.pop()
            start = segment * self._segment_bytes
            self._device.lock(self.address + start, min(self._segment_bytes, self._size - start))
            self._locked[segment] = True


class Pools:
    """A dead server's pool is unmapped when its last lane lets go, or RAM would double."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._mapped: dict[bytes, MappedPool] = {}
        self._mutex = threading.Lock()
        self._released: list[MappedPool] = []  # before the engine began to serve
        self._serving = self._ended = False

    def acquire(self, fd: int, welcome: Welcome) -> MappedPool:
        with self._mutex:
            pool = self._mapped.get(welcome.generation)
            if pool is None:
                pool = self._mapped[welcome.generation] = MappedPool(fd, welcome, self._device)
                if self._serving:
                    _in_background(pool.lock)
            pool.users += 1
            return pool

    def release(self, pool: MappedPool) -> None:
        with self._mutex:
            pool.users -= 1
            if pool.users:
                return
            del self._mapped[pool.generation]
            if self._ended or not (self._device.has_graphs and pool.is_locked_anywhere):
                pool.close(throttled=False)
            elif self._serving:
                _in_background(pool.close)
            else:
                self._released.append(pool)

    def lock_now(self) -> None:
        for pool in list(self._mapped.values()):
            pool.lock(throttled=False)

    def begin_serving(self) -> None:
        """Before this, locking or unlocking could break the engine's capture of graphs."""
        if not self._serving:
            with self._mutex:
                self._serving = True
                for pool in self._mapped.values():
                    _in_background(pool.lock)
                while self._released:
                    _in_background(self._released.pop().close)

    def end_serving(self) -> None:
        """From now on a pool is closed as soon as it is released."""
        with self._mutex:
            self._ended = True
            while self._released:
                self._released.pop().close(throttled=False)


def _in_background(work: Callable[[bool], None]) -> None:
    threading.Thread(target=work, args=(True,), name="kvtier-lock", daemon=True).start()


@contextlib.contextmanager
def _pausing_after(throttled: bool) -> Iterator[None]:
    """Leaves the driver to a serving engine for half of the time."""
    began = time.monotonic()
    yield
    if throttled:
        time.sleep(time.monotonic() - began)
