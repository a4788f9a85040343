"""Sets of shards as bit masks, so that a position costs the same at any TP."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from kvtier.core.index.pages import padded
from kvtier.protocol import MAX_GROUPS, MAX_SHARDS

MOST_SHARDS = MAX_GROUPS * MAX_SHARDS
_SHARED_TABLE_SHARDS = 64
_MOST_REMEMBERED = 4096


class Shard(Struct, frozen=True, gc=False):
    """One KV group on one worker. Workers with the same KV, as with MLA, have the same one."""

    id: bytes
    size: int  # of its chunks


def bits(mask: int) -> Iterator[int]:
    """The mask of each single chunk in `mask`."""
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest


def count_chunks(masks: Iterable[int]) -> int:
    return sum(map(int.bit_count, masks))


class _Sizes(dict[int, int]):
    """The sum of the sizes of the bits in a mask."""

    def __init__(self) -> None:
        self.of_bits: list[int] = []

    def __missing__(self, mask: int) -> int:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        size = self[mask] = sum(self.of_bits[bit.bit_length() - 1] for bit in bits(mask))
        return size


class ShardTable:
    """Gives each shard a bit. Many entries share a table, which only grows."""

    def __init__(self) -> None:
        self.masks: dict[Shard, int] = {}
        self._shards: list[Shard] = []
        self.sizes = _Sizes()
        self.padded_sizes = _Sizes()
        self.full = 0  # those that some engine has said are of full attention

    def add(self, shard: Shard) -> int:
        bit = self.masks.get(shard)
        if bit is None:
            bit = self.masks[shard] = 1 << len(self._shards)
            self._shards.append(shard)
            self.sizes.of_bits.append(shard.size)
            self.padded_sizes.of_bits.append(padded(shard.size))
        return bit

    def shard(self, bit: int) -> Shard:
        return self._shards[bit.bit_length() - 1]


class ShardTables:
    """Picks the table for a new entry. Unrelated shards go to further tables, for short masks."""

    def __init__(self) -> None:
        self._tables: dict[Shard, ShardTable] = {}
        self._newest = ShardTable()

    def table_for(self, shard: Shard) -> ShardTable:
        if shard not in self._tables:
            if len(self._tables) > _MOST_REMEMBERED:
                self._tables.clear()
            if len(self._newest.masks) >= _SHARED_TABLE_SHARDS:
                self._newest = ShardTable()
            self._newest.add(shard)
            self._tables[shard] = self._newest
        return self._tables[shard]


class ShardSet(dict[ShardTable, int]):
    """Some of an engine's shards. Indexed by a table, it gives their mask there."""

    def __init__(self, shards: Iterable[Shard], windowed: bool) -> None:
        self.shards = list(dict.fromkeys(shards))
        self.size = sum(shard.size for shard in self.shards)
        self.windowed = windowed

    def __missing__(self, table: ShardTable) -> int:
        mask = self[table] = sum(map(table.add, self.shards))
        if not self.windowed:
            table.full |= mask
        return mask
