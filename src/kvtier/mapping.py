"""Mapping the pool, as the server and the workers both do."""

import contextlib
import ctypes
import mmap

_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


def map_pool(fd: int, size: int) -> tuple[mmap.mmap, int]:
    """The mapping and its address. It is kept out of forks and core dumps."""
    mapping = mmap.mmap(fd, size)
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):
            mapping.madvise(advice)
    return mapping, ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def populate(address: int, size: int) -> bool:
    """Fault the pages in, without holding the GIL. False before Linux 5.14."""
    result: int = _libc.madvise(
        ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE
    )
    return result == 0
