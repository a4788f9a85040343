"""KV in ordinary memory."""

import ctypes
import functools
from collections.abc import Callable
from importlib.util import find_spec

from kvtier.device.base import Copy, Fence
from kvtier.device.layout import Addresses, Copies
from kvtier.mapping import populate

_POPULATE_BYTES = 8 << 20  # the engine cannot allocate memory while a call runs
BatchCopy = Callable[[Addresses, Addresses, Addresses], None]


class Cpu:
    """A step's work is done by the time it returns, so there is nothing to fence."""

    def fence(self) -> Fence:
        return None

    def copier(self, to_device: bool) -> Copy:
        batch_copy = _batch_copy()

        def copy(copies: Copies, fence: Fence, locked: bool) -> None:
            device, pool, sizes = copies
            batch_copy(*((pool, device) if to_device else (device, pool)), sizes)

        return copy

    def lock(self, address: int, size: int) -> bool:
        starts = range(0, size, _POPULATE_BYTES)
        return all(populate(address + at, min(_POPULATE_BYTES, size - at)) for at in starts)

    def unlock(self, address: int) -> None:
        pass


@functools.cache
def _batch_copy() -> BatchCopy:
    # numba comes with vLLM. Only `kvtier doctor` and `kvtier bench` can run without it.
    if find_spec("numba") is None:
        return _copy_in_turn
    from kvtier.device.streaming import batch_copy

    return batch_copy  # type: ignore[no-any-return]


def _copy_in_turn(sources: Addresses, targets: Addresses, sizes: Addresses) -> None:
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)
