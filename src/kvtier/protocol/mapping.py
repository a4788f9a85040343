"""Making the pool's memory, and mapping it as the server and the workers both do."""

import contextlib
import ctypes
import fcntl
import mmap
import os

# Python has only the names that its build's headers had, and conda-forge's are older than these.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


def create_memfd(name: str, size: int) -> int:
    """Its size is sealed: a process that shrank it would crash all others that have it mapped."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"memfd_create: {os.strerror(code)}")
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return fd


def map_pool(fd: int, size: int) -> tuple[mmap.mmap, int]:
    """The mapping and its address. It is kept out of forks and core dumps."""
    mapping = mmap.mmap(fd, size)
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):
            mapping.madvise(advice)
    return mapping, address_of(mapping)


def address_of(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def populate(address: int, size: int) -> bool:
    """Fault the pages in, without holding the GIL. False before Linux 5.14."""
    result: int = _libc.madvise(
        ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE
    )
    return result == 0
