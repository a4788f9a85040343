"""The RAM that the server shares with its engines."""

import ctypes
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

from kvtier.backends import memory, numa
from kvtier.core.allocator import PAGE_BYTES
from kvtier.errors import UserError
from kvtier.protocol.mapping import create_memfd, map_pool, populate
from kvtier.settings.sizes import format_size

log = logging.getLogger(__name__)

SEGMENT_BYTES = 4 << 30  # page-locked one at a time, so no slot may cross from one to the next
_DEFAULT_SHARE = 1 / 4
_HEADROOM_BYTES = 64 << 20
_TOUCH_BYTES = 64 << 20
_PREDECESSOR_SECONDS = 3.0


class Pool:
    """A memfd: /dev/shm does not limit it, and a crash leaves no file."""

    def __init__(self, size: int) -> None:
        self.size = size // PAGE_BYTES * PAGE_BYTES
        self.generation = os.urandom(8)
        self.fd = create_memfd("kvtier-pool", self.size)
        self._mapping, self._address = map_pool(self.fd, self.size)
        self.view = memoryview(self._mapping)
        if refusal := numa.place(self._address, self.size, numa.find()):
            log.warning("%s. %s", *refusal)
        # A first touch is many times slower than a copy, so no request is to pay for it.
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(self._touch, range(0, self.size, _TOUCH_BYTES)))

    def move(self, source: int, target: int, size: int) -> None:
        ctypes.memmove(self._address + target, self._address + source, size)

    def _touch(self, start: int) -> None:
        size = min(_TOUCH_BYTES, self.size - start)
        if not populate(self._address + start, size):
            ctypes.memset(self._address + start, 0, size)


def affordable_size(wanted: int | None) -> int:
    """The pool's size, once there is room for it. Without room, the kernel would kill someone."""
    found = memory.measure()
    size = wanted or int(found.available * _DEFAULT_SHARE)
    needed = size + _HEADROOM_BYTES
    # Engines take a moment to unmap the pool of a server that has just died.
    deadline = time.monotonic() + _PREDECESSOR_SECONDS
    while found.available < needed <= found.limit and time.monotonic() < deadline:
        time.sleep(0.05)
        found = memory.measure()
    if found.available < needed:
        raise UserError(
            f"The pool needs {needed} bytes ({format_size(needed)}), but {found.limited_by} has "
            f"{found.available} ({format_size(found.available)}) available. "
            "Lower --ram, or free memory, or raise the limit."
        )
    return size
