"""KV in torch's memory, and a stand-in engine that moves it."""

from collections.abc import Sequence
from os import PathLike

import torch

from kvtier.engine.copiers.base import CopyError
from kvtier.engine.copiers.devices import device_for
from kvtier.engine.layout import Pages
from kvtier.engine.worker.shard import UncachedShard
from kvtier.tools.harness.stand_in import StandIn

BLOCK_TOKENS = 16


def random_kv(place: torch.device, page_sizes: Sequence[int], blocks: int) -> list[torch.Tensor]:
    """One layer for each page size, indexed by block and byte."""
    return [_random_bytes(place, blocks * size).view(blocks, size) for size in page_sizes]


def _random_bytes(place: torch.device, count: int) -> torch.Tensor:
    """Drawn eight at a time, which is as many times faster on a CPU."""
    words = torch.empty(count // 8 + 1, dtype=torch.int64, device=place).random_(-(2**63), None)
    return words.view(torch.uint8)[:count]


def engine_for(
    socket: PathLike[str], layers: Sequence[torch.Tensor], copy_path: str = "auto"
) -> StandIn:
    """Each layer's first axis counts blocks."""
    blocks = len(layers[0])
    pages = [Pages.of(t.data_ptr(), t.shape, t.stride(), t.element_size(), blocks) for t in layers]
    engine = StandIn(
        socket,
        blocks=blocks,
        block_tokens=BLOCK_TOKENS,
        device=device_for(layers[0].device),
        pages=pages,
        copy_path=copy_path,
    )
    if isinstance(engine.shard, UncachedShard):
        engine.close()
        raise CopyError(engine.shard.summary)
    return engine


def finish_work(place: torch.device) -> None:
    """Wait for the model's stream alone, and not for copies."""
    if place.type != "cpu":
        torch.cuda.current_stream(place).synchronize()
