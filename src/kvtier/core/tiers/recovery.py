"""Puts the files that an earlier server left into the index."""

from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Chunk, Entry
from kvtier.core.index.index import Index
from kvtier.core.index.pages import file_bytes
from kvtier.core.index.shards import MOST_SHARDS, Shard
from kvtier.core.tiers.disk import DiskTier
from kvtier.core.tiers.ops import ChunkRef, StoredChunk
from kvtier.protocol.keys import HASH_BYTES

_FILES_PER_SLICE = 64
_MOST_VISITS = 1 << 12
_MEASURING_READS = 2


class Recovery:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._visits: dict[int, Visit] = {}  # files of the same second share one
        self._measuring_reads: dict[DiskTier, int] = {}

    def advance(self, disk: DiskTier, now: float) -> None:
        """Index a slice of what the disk's scan has found."""
        files = disk.unindexed[-_FILES_PER_SLICE:]
        del disk.unindexed[-_FILES_PER_SLICE:]
        for file in files:
            chunk = self._add(disk, file, now)
            if disk.is_first_scan:
                disk.bytes_at_start += file_bytes(file.size)
            # The first request must not find out the hard way that a disk is slower than prefill.
            reads = self._measuring_reads.get(disk, 0)
            if chunk is not None and reads < _MEASURING_READS:
                self._measuring_reads[disk] = reads + 1
                disk.read(chunk, now, only_to_measure=True)

    def _add(self, disk: DiskTier, file: StoredChunk, now: float) -> Chunk | None:
        index, shard = self._index, Shard(file.key[HASH_BYTES:], file.size)
        entry = self._position(file, shard, self._visit(now - file.age))
        table = entry.table
        if file.key in disk.deletions or len(table.masks) >= MOST_SHARDS:
            index.prune(entry)
            return None
        bit = table.add(shard)
        if bit & table.windowed:
            entry = index.windows_of(entry)
        index.catch_up(entry)
        chunk = Chunk(entry, bit)
        if chunk.on_disk:
            ref = ChunkRef(file.key, file.parent, file.size)
            if not disk.is_indexed(ref, chunk):  # it is on another disk, or under another name
                disk.deletions.add(ref)
            return None
        index.add_to_disk(entry, bit, disk.file_for(chunk, file.parent))
        return chunk

    def _position(self, file: StoredChunk, shard: Shard, visit: Visit) -> Entry:
        """A name's parent is at the position before, or is another shard's chunk at this one."""
        index, table = self._index, self._index.tables.table_for(shard)
        prefix_hash, parent_hash = file.key[:HASH_BYTES], file.parent[:HASH_BYTES]
        entry = index.entry(prefix_hash, None, table, visit)
        if visit.time > entry.visit.time:
            entry.visit = visit
        if entry.parent is None and parent_hash not in (b"", prefix_hash):
            parent = index.entry(parent_hash, None, table, visit)
            index.entry(prefix_hash, parent, table, visit)
        return entry

    def _visit(self, time: float) -> Visit:
        if len(self._visits) > _MOST_VISITS:
            self._visits.clear()
        if int(time) not in self._visits:
            self._visits[int(time)] = Visit(time)
        return self._visits[int(time)]
