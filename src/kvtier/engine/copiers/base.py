"""What kvtier needs from the hardware that holds the KV."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.layout import Addresses

# Pages in one call. Far larger batches have crashed NVIDIA's driver.
MAX_BATCH_PAGES = 4096

Bytes = NDArray[np.uint8]
# Copies pages of one size from sources to targets. None is running once it returns or raises.
Copy = Callable[[Addresses, Addresses, int], None]


class CopyError(RuntimeError):
    """The device cannot do what was asked, or did it wrong."""


class UnsupportedError(CopyError):
    """This driver lacks what the path needs."""


def describe(error: BaseException) -> str:
    """On one line, and short enough for the server's status."""
    text = str(error) if isinstance(error, CopyError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:500]


class Path(NamedTuple):
    """One way to copy. As many threads as the device's `overlap` may call each direction."""

    name: str
    load: Copy
    store: Copy
    needs_locked: bool = False  # it is only for page-locked memory
    handicap: float = 1  # how many times faster it must be, for a cost that timing cannot show


class Fence(Protocol):
    def wait(self) -> None:
        """Return once the work before the fence is done."""


class _NoFence:
    def wait(self) -> None:
        pass


NO_FENCE = _NoFence()


class Device(Protocol):
    name: str
    paths: tuple[str, ...]
    overlap: int  # batches of loads in flight
    store_overlap: int
    batch_bytes: int
    has_graphs: bool  # which an engine captures as it starts

    def open(self, path: str) -> Path:
        """Compile and allocate all that the path will ever need."""

    def fence(self) -> Fence:
        """Mark the model's work that the calling thread has queued so far."""

    def lock(self, address: int, size: int) -> None:
        """Make host memory fast to copy. After a `CopyError` it is as it was."""

    def unlock(self, address: int) -> None: ...

    # For the self-test. None of these goes through a path.

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def read(self, address: int, into: Bytes) -> None: ...

    def write(self, address: int, data: Bytes) -> None: ...
