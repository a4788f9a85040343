"""Where a block's bytes are on the device, and where they go in a slot.

A slot holds its blocks one after another, each as the pages of all its layers.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.transfer import ChunkCopy
from kvtier.errors import UserError
from kvtier.protocol import SKIP

Addresses = NDArray[np.int64]


class Pages(NamedTuple):
    """One layer's share of every block: `size` bytes at `address + block * stride`."""

    address: int
    stride: int
    size: int

    @classmethod
    def runs_of(
        cls, address: int, shape: Sequence[int], strides: Sequence[int], item: int, blocks: int
    ) -> list["Pages"]:
        """As `of`, but a block's parts may have padding between them, which is not copied."""
        rows, rest = divmod(shape[0], blocks)
        if rest or rows == 1:
            return [cls.of(address, shape, strides, item, blocks)]
        part = cls.of(address, shape, strides, item, shape[0])
        stride = part.stride * rows
        return [cls(address + row * part.stride, stride, part.size) for row in range(rows)]

    @classmethod
    def of(
        cls, address: int, shape: Sequence[int], strides: Sequence[int], item: int, blocks: int
    ) -> "Pages":
        """From a tensor whose first axis counts blocks, or equal parts of blocks."""
        rows, rest = divmod(shape[0], blocks)
        axes = [(strides[0], rows), *zip(strides[1:], shape[1:], strict=True)]
        extent, has_gaps = 1, False
        for stride, size in sorted(axes):
            has_gaps |= size > 1 and stride != extent
            extent *= size
        overlaps = blocks > 1 and strides[0] * rows < extent
        if rest or has_gaps or overlaps or extent == 0:
            raise UserError(
                f"kvtier cannot copy KV of shape {tuple(shape)} and strides {tuple(strides)} in "
                f"{blocks} blocks, because a block's bytes are not in one piece. "
                "Set VLLM_KV_CACHE_LAYOUT to LBNHC, LBHNC, BLNHC or BLHNC."
            )
        return cls(address, strides[0] * rows * item, extent * item)


class Copies(NamedTuple):
    device: Addresses
    pool: Addresses
    sizes: Addresses


class Layout:
    def __init__(self, groups: Sequence[Sequence[Pages]], blocks: int | Sequence[int]) -> None:
        """`blocks` is how many there are: in all groups alike, or in each."""
        self.groups = [_joined(layers) for layers in groups]
        self.block_bytes = [sum(pages.size for pages in group) for group in self.groups]
        self.blocks = [blocks] * len(groups) if isinstance(blocks, int) else list(blocks)
        self._columns = [np.array(group, np.int64).reshape(-1, 3).T for group in self.groups]

    def plan(
        self, chunks: Sequence[ChunkCopy], offsets: Sequence[int], pool_address: int
    ) -> Copies:
        by_group: dict[int, list[tuple[list[int], int]]] = {}
        for chunk, offset in zip(chunks, offsets, strict=True):
            if offset != SKIP:
                by_group.setdefault(chunk.group, []).append((chunk.blocks, pool_address + offset))
        plans = [self._plan_group(group, slots) for group, slots in by_group.items()]
        if len(plans) == 1:
            return plans[0]
        nothing = Copies(*np.empty((3, 0), np.int64))
        return Copies(*map(np.concatenate, zip(nothing, *plans, strict=True)))

    def gaps(
        self, chunks: Sequence[ChunkCopy], offsets: Sequence[int]
    ) -> Iterator[tuple[int, int]]:
        """The offset and size of each part of these slots that no block is copied to."""
        for chunk, offset in zip(chunks, offsets, strict=True):
            if offset != SKIP and SKIP in chunk.blocks:
                size = self.block_bytes[chunk.group]
                places = (place for place, block in enumerate(chunk.blocks) if block == SKIP)
                yield from ((offset + place * size, size) for place in places)

    def _plan_group(self, group: int, slots: list[tuple[list[int], int]]) -> Copies:
        addresses, strides, sizes = self._columns[group]
        block_bytes = self.block_bytes[group]
        counts = np.array([len(blocks) for blocks, _ in slots])
        blocks = np.fromiter(chain.from_iterable(blocks for blocks, _ in slots), np.int64)
        if blocks.min() < SKIP or blocks.max() >= self.blocks[group]:
            raise IndexError(f"a block is not among the device's {self.blocks[group]}")
        starts = np.array([slot for _, slot in slots]) - (counts.cumsum() - counts) * block_bytes
        places = starts.repeat(counts) + np.arange(len(blocks)) * block_bytes
        wanted = blocks != SKIP
        return Copies(
            (blocks[wanted, None] * strides + addresses).ravel(),
            (places[wanted, None] + (sizes.cumsum() - sizes)).ravel(),
            np.tile(sizes, wanted.sum()),
        )


def _joined(layers: Sequence[Pages]) -> list[Pages]:
    """Layers that share a tensor count once, and neighbours within a block become one copy."""
    joined: list[Pages] = []
    for pages in dict.fromkeys(layers):
        last = joined[-1] if joined else None
        if last and (last.address + last.size, last.stride) == (pages.address, pages.stride):
            joined[-1] = last._replace(size=last.size + pages.size)
        else:
            joined.append(pages)
    return joined
