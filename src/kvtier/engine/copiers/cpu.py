"""KV in ordinary memory."""

import ctypes
import math
import mmap
import os
from importlib.util import find_spec

import numpy as np

from kvtier.engine.copiers.base import NO_FENCE, Bytes, Fence, Path
from kvtier.engine.layout import Addresses
from kvtier.protocol.mapping import map_pool, populate

_POPULATE_BYTES = 8 << 20  # the engine cannot allocate memory while a call runs


class Cpu:
    name = "the CPU"
    has_graphs = False
    store_overlap = 1  # nobody waits for a store, and a second thread would slow the engine
    batch_bytes = 64 << 20  # a thread waits for the GIL after each, and a grant has only a few

    def __init__(self) -> None:
        # A request waits for a load, and one core cannot use all of the memory's bandwidth.
        self.overlap = min(2, len(os.sched_getaffinity(0)))
        # numba comes with vLLM. Only `kvtier doctor` and `kvtier bench` can run without it.
        self.paths: tuple[str, ...] = ("batch", "plain") if find_spec("numba") else ("plain",)
        self._allocated: dict[int, mmap.mmap] = {}

    def open(self, path: str) -> Path:
        if path == "plain":
            # Beside a model, it waits for the GIL after every page.
            return Path(path, _copy_in_turn, _copy_in_turn, handicap=math.inf)
        from kvtier.engine.copiers.streaming import batch_copy

        def copy(sources: Addresses, targets: Addresses, size: int) -> None:
            batch_copy(sources, targets, np.full(len(sources), size))

        return Path(path, copy, copy)

    def fence(self) -> Fence:
        return NO_FENCE  # a step's work is done by the time it returns

    def lock(self, address: int, size: int) -> None:
        for start in range(0, size, _POPULATE_BYTES):
            populate(address + start, min(_POPULATE_BYTES, size - start))

    def unlock(self, address: int) -> None:
        pass

    def allocate(self, size: int) -> int:
        mapping, address = map_pool(-1, size)
        self._allocated[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._allocated.pop(address).close()

    def read(self, address: int, into: Bytes) -> None:
        ctypes.memmove(into.ctypes.data, address, into.size)

    def write(self, address: int, data: Bytes) -> None:
        ctypes.memmove(address, data.ctypes.data, data.size)


def _copy_in_turn(sources: Addresses, targets: Addresses, size: int) -> None:
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        ctypes.memmove(target, source, size)
