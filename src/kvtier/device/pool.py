"""The server's pool as a worker sees it: mapped once for both lanes, and page-locked."""

import threading
import time

from kvtier.device.base import Device
from kvtier.mapping import map_pool
from kvtier.protocol import Welcome


class MappedPool:
    def __init__(self, fd: int, welcome: Welcome, device: Device) -> None:
        self.generation = welcome.generation
        self.users = 0
        # One for each lane to hold while it copies: no segment is locked under a running copy.
        self.guards = (threading.Lock(), threading.Lock())
        self._device = device
        self._mapping, self.address = map_pool(fd, welcome.pool_bytes)
        self._untried = [
            (self.address + start, min(welcome.segment_bytes, welcome.pool_bytes - start))
            for start in range(0, welcome.pool_bytes, welcome.segment_bytes)
        ]
        self._segments = len(self._untried)
        self._locked: list[int] = []

    @property
    def locked(self) -> bool:
        return len(self._locked) == self._segments

    def lock(self, paced: bool = False) -> None:
        """Locking holds up every CUDA call, so a serving engine is left half of the time."""
        while self._untried:
            with self.guards[0], self.guards[1]:
                began = time.monotonic()
                if self._untried:
                    address, size = self._untried.pop()
                    if self._device.lock(address, size):
                        self._locked.append(address)
            time.sleep(paced * (time.monotonic() - began))

    def close(self) -> None:
        with self.guards[0], self.guards[1]:
            self._untried.clear()
            while self._locked:
                self._device.unlock(self._locked.pop())
            self._mapping.close()


class Pools:
    """A dead server's pool is unmapped when its last lane lets go, or RAM would double."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._mapped: dict[bytes, MappedPool] = {}
        self._mutex = threading.Lock()
        self._serving = False

    def acquire(self, fd: int, welcome: Welcome) -> MappedPool:
        with self._mutex:
            pool = self._mapped.get(welcome.generation)
            if pool is None:
                pool = self._mapped[welcome.generation] = MappedPool(fd, welcome, self._device)
                if self._serving:
                    _lock_in_background(pool)
            pool.users += 1
            return pool

    def release(self, pool: MappedPool) -> None:
        with self._mutex:
            pool.users -= 1
            if not pool.users:
                self._mapped.pop(pool.generation).close()

    def lock_now(self) -> None:
        for pool in list(self._mapped.values()):
            pool.lock()

    def begin_serving(self) -> None:
        """Before this the engine may be capturing graphs, which page-locking would break."""
        if not self._serving:
            with self._mutex:
                self._serving = True
                for pool in self._mapped.values():
                    _lock_in_background(pool)


def _lock_in_background(pool: MappedPool) -> None:
    threading.Thread(target=pool.lock, args=(True,), name="kvtier-lock", daemon=True).start()
