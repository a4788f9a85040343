"""The chunks in the device's own cache. RAM may give its copies of those up, so each is written
back shortly before the engine would evict it."""

import operator
from collections import OrderedDict, deque
from typing import NamedTuple

from kvtier.engine.scheduler.interfaces import DeviceBlocks
from kvtier.engine.scheduler.state import Origin
from kvtier.engine.transfer import ChunkCopy

_LEAST_AHEAD, _MOST_AHEAD = 1 / 16, 1 / 2  # of the device
_REMEMBERED_NEEDS = 16
_LOOKS_PER_AHEAD = 8
_MOST_AT_ONCE = 1024


class Resident(NamedTuple):
    chunk: ChunkCopy
    contents: list[object]  # of its blocks
    origin: Origin


class Residents:
    def __init__(self, blocks: DeviceBlocks) -> None:
        self.lost: list[bytes] = []  # prefix hashes that the server has yet to hear of
        self._blocks = blocks
        self._by_block: OrderedDict[int, Resident] = OrderedDict()  # its last, the first to go
        self._needs: deque[int] = deque([0], maxlen=_REMEMBERED_NEEDS)  # of recent requests
        self._taken = 0  # blocks, since the last look

    def __bool__(self) -> bool:
        return bool(self._by_block)

    def __contains__(self, chunk: ChunkCopy) -> bool:
        return chunk.blocks[-1] in self._by_block

    def add(self, chunks: list[ChunkCopy], origin: Origin) -> list[bytes]:
        """Gives the prefix hashes of those that the engine's cache has."""
        added = []
        for chunk in chunks:
            contents = self._blocks.contents(chunk.blocks)
            if None in contents:
                continue
            earlier = self._by_block.pop(chunk.blocks[-1], None)
            if earlier is not None and earlier.chunk.prefix_hash != chunk.prefix_hash:
                self.lost.append(earlier.chunk.prefix_hash)
            self._by_block[chunk.blocks[-1]] = Resident(chunk, contents, origin)
            added.append(chunk.prefix_hash)
        return added

    def note_need(self, blocks: int) -> None:
        """A request has taken so many. The next may well take as many at once."""
        self._needs.append(blocks)

    def note_taken(self, blocks: int) -> None:
        self._taken += blocks

    def look_again(self) -> None:
        self._taken = self._blocks.capacity

    def take_due(self, busy: int, loading: int) -> list[Resident]:
        """Those near eviction. `busy` blocks are being written back, and `loading` ones loaded.

        RAM can give up nothing of a load until it has ended, so that is when its room is made good.
        """
        capacity = self._blocks.capacity
        ahead = min(max(self._needs), int(capacity * _MOST_AHEAD)) - loading
        ahead = max(ahead, int(capacity * _LEAST_AHEAD))
        if self._taken * _LOOKS_PER_AHEAD < ahead:
            return []
        self._taken = 0
        return self.take_next(ahead - busy, busy)

    def take_next(self, count: int, busy: int) -> list[Resident]:
        """Those among the next `count` blocks to go. Half of the free ones stay for requests."""
        taken: list[Resident] = []
        room = (self._blocks.free - busy) // 2
        for block in filter(self._by_block.__contains__, self._blocks.next_evicted(count)):
            resident = self._by_block[block]
            if not self._is_intact(resident):
                self._lose(block)
                continue
            room -= len(resident.chunk.blocks)
            if room < 0 or len(taken) == _MOST_AT_ONCE:
                break
            taken.append(self._by_block.pop(block))
        return taken

    def is_any_among_next(self, count: int) -> bool:
        return not self._by_block.keys().isdisjoint(self._blocks.next_evicted(count))

    def forget_evicted(self) -> None:
        """A burst of requests may outrun the write-backs, and a reset takes all at once."""
        while self._by_block:
            block, resident = next(iter(self._by_block.items()))
            if self._is_intact(resident):
                return
            self._lose(block)

    def forget(self, erased: Origin | None = None) -> None:
        """Those that this erasure covers, or all."""
        for block, resident in list(self._by_block.items()):
            if erased is None or erased.covers(resident.origin):
                self._lose(block)

    def _lose(self, block: int) -> None:
        self.lost.append(self._by_block.pop(block).chunk.prefix_hash)

    def _is_intact(self, resident: Resident) -> bool:
        contents = self._blocks.contents(resident.chunk.blocks)
        return all(map(operator.is_, contents, resident.contents))
