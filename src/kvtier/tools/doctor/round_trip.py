"""Stores KV through a temporary server, loads it into other blocks, and compares every byte."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvtier import protocol
from kvtier.engine.copiers.base import Device, describe
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.layout import Pages
from kvtier.engine.worker.shard import UncachedShard
from kvtier.settings import Settings
from kvtier.tools.doctor import gpus
from kvtier.tools.doctor.finding import Finding, fail, ok
from kvtier.tools.doctor.tiers import scratch_folder
from kvtier.tools.harness.server import CacheServer, scratch_server
from kvtier.tools.harness.stand_in import StandIn, aligned_bytes, hashes_of

_BLOCKS, _PAGE_BYTES = 128, 8192
_SHAPE = (8, _BLOCKS, _PAGE_BYTES)
_POOL_BYTES = 32 << 20


class Kv(Protocol):
    name: str
    pages: list[Pages]
    device: Device

    def write(self, values: NDArray[np.uint8]) -> None: ...

    def read(self) -> NDArray[np.uint8]: ...


class HostKv:
    name = "the CPU"

    def __init__(self) -> None:
        self._kv = aligned_bytes(*_SHAPE)
        self.pages = [Pages(layer.ctypes.data, _PAGE_BYTES, _PAGE_BYTES) for layer in self._kv]
        self.device: Device = Cpu()

    def write(self, values: NDArray[np.uint8]) -> None:
        self._kv[:] = values

    def read(self) -> NDArray[np.uint8]:
        return self._kv


class GpuKv:
    """A write is queued behind other work, so a copy that ignored its fence would be caught."""

    def __init__(self, index: int) -> None:
        import torch

        self._torch: Any = torch
        self._place = torch.device("cuda", index)
        self._beside = self._torch.cuda.Stream(self._place)
        self._kv = torch.zeros(_SHAPE, dtype=torch.uint8, device=self._place)
        self.pages = [Pages(layer.data_ptr(), _PAGE_BYTES, _PAGE_BYTES) for layer in self._kv]
        self.device = gpus.open_gpu(index)
        self.name = f"{self.device.name}, under concurrent compute"

    def write(self, values: NDArray[np.uint8]) -> None:
        staged = self._torch.from_numpy(values).to(self._place)
        self._compute(50)
        self._kv.copy_(staged)
        with self._torch.cuda.stream(self._beside):
            self._compute(200)  # still running while the KV is copied

    def read(self) -> NDArray[np.uint8]:
        return np.asarray(self._kv.cpu().numpy())

    def _compute(self, rounds: int) -> None:
        matrix = self._torch.ones(4096, 4096, device=self._place)
        for _ in range(rounds):
            self._torch.mm(matrix, matrix)


def check(settings: Settings) -> Iterator[Finding]:
    with (
        scratch_folder(next(iter(settings.disk), tempfile.gettempdir())) as folder,
        scratch_server(_POOL_BYTES, "--disk", folder) as server,
    ):
        count = gpus.count()
        if not count:
            yield from _round_trip(HostKv(), server, settings)
        for index in range(count):
            try:
                yield from _round_trip(GpuKv(index), server, settings)
            except RuntimeError as error:
                yield fail(f"GPU {index} cannot be tested: {describe(error)}", "See above.")


def _round_trip(kv: Kv, server: CacheServer, settings: Settings) -> Iterator[Finding]:
    random = np.random.default_rng()
    with StandIn(
        server.socket,
        blocks=_BLOCKS,
        block_tokens=16,
        device=kv.device,
        pages=kv.pages,
        copy_path=settings.copy_path,
    ) as engine:
        if isinstance(engine.shard, UncachedShard):
            yield fail(engine.shard.summary, "An engine there would serve without the cache.")
            return
        prefix_hashes = hashes_of(os.urandom(8).hex(), _BLOCKS // engine.chunk_blocks)
        kv.write(values := random.integers(1, 256, _SHAPE, np.uint8))
        engine.store(prefix_hashes)
        for name, tier in (("RAM", protocol.RAM), ("disk", protocol.DISK)):
            blocks = random.permutation(_BLOCKS).tolist()
            found = engine.look_up(prefix_hashes).tiers == bytes([tier]) * len(prefix_hashes)
            kv.write(np.zeros_like(values))
            if not found or engine.load(prefix_hashes, blocks) < len(prefix_hashes):
                yield fail(f"what was stored did not come back from {name}", "Check the disk.")
            elif np.array_equal(kv.read()[:, blocks], values):
                yield ok(f"exact between {name} and {kv.name}")
            else:
                yield fail(
                    f"wrong bytes between {name} and {kv.name}",
                    "Do not serve with kvtier on this machine, and report this output.",
                )
            engine.end_request()
            server.clear("ram")
