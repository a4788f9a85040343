"""A chunk as a file, read and written straight between the file and the pool."""

import contextlib
import errno
import mmap
import os
import threading

from kvtier.backends.record import HEADER_BYTES, header_for, verify
from kvtier.core.index.pages import PAGE_BYTES, padded
from kvtier.core.tiers.ops import ChunkRef, Outcome


class _HeaderPages(threading.local):
    """Aligned for O_DIRECT, and kept by each thread: unmapping a page interrupts every core."""

    def __init__(self) -> None:
        self.read, self.write = mmap.mmap(-1, PAGE_BYTES), mmap.mmap(-1, PAGE_BYTES)


_pages = _HeaderPages()


class ChunkFiles:
    def __init__(self, direct: bool, for_group: bool = False) -> None:
        self.direct = direct
        self.for_group = for_group

    def read(self, path: str, ref: ChunkRef, pool: memoryview) -> Outcome:
        slot, header = _slot(ref, pool), _pages.read
        if self._transfer(path, os.O_RDONLY, header, slot) != PAGE_BYTES + len(slot):
            return Outcome.CORRUPT
        return verify(header[:HEADER_BYTES], ref.key, slot[: ref.size])

    def write(
        self,
        temporary: str,
        path: str,
        ref: ChunkRef,
        pool: memoryview,
        times: tuple[float, float] | None,
    ) -> None:
        """No fsync: after a power cut, the checksum turns a torn file into a miss."""
        slot, flags = _slot(ref, pool), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        _pages.write[:HEADER_BYTES] = header_for(ref.key, slot[: ref.size])
        try:
            if self._transfer(temporary, flags, _pages.write, slot) < PAGE_BYTES + len(slot):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if times:
                os.utime(temporary, times)
            os.rename(temporary, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def _transfer(self, path: str, flags: int, header: mmap.mmap, slot: memoryview) -> int:
        direct = self.direct
        try:
            fd = os.open(path, flags | (os.O_DIRECT if direct else 0), 0o600)
            try:
                if flags == os.O_RDONLY:
                    return os.preadv(fd, [header, slot], 0)
                if self.for_group:
                    os.fchmod(fd, 0o660)
                return os.pwritev(fd, [header, slot], 0)
            finally:
                os.close(fd)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            self.direct = False  # the file system refuses O_DIRECT; status says so
            return self._transfer(path, flags, header, slot)


def _slot(ref: ChunkRef, pool: memoryview) -> memoryview:
    return pool[ref.offset : ref.offset + padded(ref.size)]
