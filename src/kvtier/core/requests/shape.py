"""Which chunks an engine needs at each position."""

from collections import defaultdict
from collections.abc import Sequence

from kvtier.core.index.entry import Entry
from kvtier.core.index.index import Index
from kvtier.core.index.shards import Shard, ShardSet
from kvtier.protocol import WorkerHello
from kvtier.protocol.geometry import Geometry, Group


class Shape:
    def __init__(self, geometry: Geometry, workers: Sequence[WorkerHello], index: Index) -> None:
        self.geometry = geometry
        self._index = index
        full: list[Shard] = []
        windowed: dict[Group, list[Shard]] = defaultdict(list)
        self._single: dict[bytes, ShardSet] = {}
        for worker in workers:
            for ours, group in zip(worker.groups, geometry.groups, strict=True):
                if ours.block_bytes:
                    shard = Shard(ours.id, ours.block_bytes * geometry.span(group))
                    (windowed[group] if group.window else full).append(shard)
                    self._single[ours.id] = ShardSet([shard], windowed=bool(group.window))
        self.full = ShardSet(full, windowed=False)
        self.windows = {group: ShardSet(each, windowed=True) for group, each in windowed.items()}
        self.shards = [
            shard for each in (self.full, *self.windows.values()) for shard in each.shards
        ]
        self.largest_chunk = max(shard.size for shard in self.shards)
        self.table = index.tables.table_for(self.shards[0])
        # What eviction and sizing take a position to cost.
        self.position_bytes = self.full.size or sum(shard.size for shard in self.shards)

    def single(self, shard_id: bytes) -> ShardSet | None:
        return self._single.get(shard_id)

    def windows_of(self, position: Entry) -> Entry:
        """Its leaf of windows, which is made if there is none."""
        return self._index.windows_of(position, self._window_mask(position))

    def existing_windows(self, positions: Sequence[Entry]) -> list[Entry | None]:
        """The leaf of each position that has any of our windows."""
        for position in positions:
            if position.disk & self._window_mask(position):
                self.windows_of(position)
        return [position.windows for position in positions]

    def needed_windows(self, end: int) -> dict[int, list[ShardSet]]:
        """By position, the windows that it takes to go on after `end` tokens."""
        needed = defaultdict(list)
        stop = -(-end // self.geometry.chunk_tokens)
        for group, shards in self.windows.items():
            for position in range(self.geometry.first_chunk(group, end), stop):
                needed[position].append(shards)
        return dict(sorted(needed.items()))

    def _window_mask(self, position: Entry) -> int:
        mask = 0
        for shards in self.windows.values():
            mask |= shards[position.table]
        return mask
