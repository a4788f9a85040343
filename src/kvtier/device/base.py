"""What the lanes need from the hardware that holds the KV."""

from collections.abc import Callable
from typing import Protocol

from kvtier.device.layout import Copies

Fence = object
# Returns once the copies are done. The last argument says that all of the pool is page-locked.
Copy = Callable[[Copies, Fence, bool], None]


class Device(Protocol):
    def fence(self) -> Fence:
        """Marks the work that the calling thread has queued so far. A copy runs after it."""

    def copier(self, to_device: bool) -> Copy:
        """One for each lane, to be called on that lane's thread."""

    def lock(self, address: int, size: int) -> bool:
        """Make a segment of the pool fast to copy. False if it stays as it was."""

    def unlock(self, address: int) -> None: ...
