"""KV on a GPU. The calls that need compiled code are handed in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvtier.device.base import Copy, Fence
from kvtier.device.layout import Copies

# Queues (sources, targets, sizes, whether the sources may be read early) on the current stream.
QueueCopies = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], None]


class Calls(NamedTuple):
    dma: QueueCopies
    kernel: QueueCopies | None  # faster for loading small pages, but only from page-locked memory
    register: Callable[[int, int], bool]
    unregister: Callable[[int], None]


class Cuda:
    """The current device and stream belong to a thread, so every use here names its own."""

    def __init__(self, index: int, calls: Calls, cuda: Any = torch.cuda) -> None:
        self._index = index
        self._calls = calls
        self._cuda = cuda

    def fence(self) -> Fence:
        event = self._cuda.Event()
        event.record(self._cuda.current_stream(self._index))
        return event

    def copier(self, to_device: bool) -> Copy:
        cuda, calls = self._cuda, self._calls
        stream = cuda.Stream(self._index)

        def copy(copies: Copies, fence: Fence, locked: bool) -> None:
            device, pool, sizes = map(torch.from_numpy, copies)
            sources, targets = (pool, device) if to_device else (device, pool)
            queue = calls.kernel if calls.kernel and to_device and locked else calls.dma
            cuda.set_device(self._index)
            with cuda.stream(stream):
                stream.wait_event(fence)
                try:
                    # A pinned slot does not change, but blocks do until the fence has passed.
                    queue(sources, targets, sizes, to_device)
                finally:
                    done = cuda.Event(blocking=True)  # so that waiting does not spin a core
                    done.record(stream)
                    done.synchronize()

        return copy

    def lock(self, address: int, size: int) -> bool:
        self._cuda.set_device(self._index)
        return self._calls.register(address, size)

    def unlock(self, address: int) -> None:
        self._cuda.set_device(self._index)
        self._calls.unregister(address)
