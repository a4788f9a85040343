"""The calls that a GPU's driver must have. `cuda.py` has NVIDIA's, and `hip.py` AMD's."""

import ctypes
from collections.abc import Callable
from typing import Protocol

from kvtier.engine.layout import Addresses

# The C function for each page, of (target, source, size, stream). ctypes releases the GIL for it.
ASYNC_COPY = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)

AsyncCopy = Callable[[int, int, int, int], int]
# Queues (sources, targets, sizes) on a stream.
BatchCopy = Callable[[Addresses, Addresses, Addresses, int], None]


class Driver(Protocol):
    """One GPU. Calls raise `CopyError`, and need `enter` first on each thread."""

    name: str
    paths: tuple[str, ...]

    def enter(self) -> None: ...

    def check(self, result: int, call: str) -> None: ...

    def create_stream(self) -> int:
        """One that neither waits for the default stream nor holds it up."""

    def create_event(self) -> int:
        """One that is waited for without spinning a core."""

    def record(self, event: int, stream: int) -> None: ...

    def wait(self, event: int) -> None: ...

    def destroy_event(self, event: int) -> None: ...

    def register(self, address: int, size: int) -> None: ...

    def unregister(self, address: int) -> None: ...

    def allocate(self, size: int) -> int: ...

    def allocate_pinned(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def free_bytes(self) -> int: ...

    def copy_now(self, target: int, source: int, size: int, to_device: bool) -> None: ...

    def async_copy(self, to_device: bool) -> AsyncCopy: ...

    def batch_copy(self, to_device: bool) -> BatchCopy: ...

    def kernel_architecture(self) -> int:
        """90 for sm_90."""
