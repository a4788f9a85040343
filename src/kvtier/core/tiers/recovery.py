"""Puts the files that an earlier server left into the index."""

from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Chunk, Entry
from kvtier.core.index.index import Index
from kvtier.core.index.pages import file_bytes
from kvtier.core.index.shards import MOST_SHARDS, Shard
from kvtier.core.tiers.ages import Ages
from kvtier.core.tiers.disk import DiskTier
from kvtier.core.tiers.ops import ChunkRef, StoredChunk
from kvtier.protocol.keys import HASH_BYTES

_FILES_PER_SLICE = 64
_MOST_VISITS = 1 << 12
_MEASURING_READS = 2


class Recovery:
    def __init__(self, index: Index, ages: Ages) -> None:
        self._index = index
        self._ages = ages
        self._visits: dict[int, Visit] = {}  # files of the same second share one
        self._measuring_reads: dict[DiskTier, int] = {}

    def advance(self, disk: DiskTier, now: float) -> None:
        """Index a slice of what the disk's scan has found."""
        files = disk.unindexed[-_FILES_PER_SLICE:]
        del disk.unindexed[-_FILES_PER_SLICE:]
        if len(self._visits) > _MOST_VISITS:
            self.forget_visits()
        if disk.is_first_scan:
            disk.bytes_at_start += sum([file_bytes(file.size) for file in files])
        for file in files:
            tenant, stored = self._index.tenants.get(file.tenant), self._ages.unix_time - file.age
            if tenant.erasures or stored < self._ages.cutoff:
                disk.deletions.add(_ref(file))
                continue
            tenant.seen = max(tenant.seen, now - file.age)
            entry = self._position(file, now)
            self._index.assign([entry], tenant)
            chunk = self._add(disk, entry, file, stored)
            if chunk is None:
                self._index.prune(entry)
            elif self._measuring_reads.get(disk, 0) < _MEASURING_READS:
                # The first request must not find out the hard way that it is slower than prefill.
                self._measuring_reads[disk] = self._measuring_reads.get(disk, 0) + 1
                disk.read(chunk, now, only_to_measure=True)

    def forget_visits(self) -> None:
        self._visits.clear()

    def _add(self, disk: DiskTier, entry: Entry, file: StoredChunk, stored: float) -> Chunk | None:
        index, table = self._index, entry.table
        if file.key in disk.deletions or len(table.masks) >= MOST_SHARDS:
            return None
        bit = table.add(Shard(file.key[HASH_BYTES:], file.size))
        # A name's parent is at the position before, or is another shard's chunk at this one.
        if entry.parent is None and file.parent and not file.parent.startswith(entry.prefix_hash):
            parent = index.entry(file.parent[:HASH_BYTES], None, table, entry.visit)
            index.entry(entry.prefix_hash, parent, table, entry.visit)
        if entry.windows is not None and bit & (entry.windows.ram | entry.windows.disk):
            entry = index.windows_of(entry, bit)  # or else the first lookup moves it there
            index.catch_up(entry)
        chunk = Chunk(entry, bit)
        if entry.disk & bit:
            ref = _ref(file)
            if not disk.is_indexed(ref, chunk):  # it is on another disk, or under another name
                disk.deletions.add(ref)
            return None
        self._ages.note_stored(entry, stored)
        index.add_to_disk(entry, bit, disk.file_for(chunk, file.parent, file.tenant))
        return chunk

    def _position(self, file: StoredChunk, now: float) -> Entry:
        index, second = self._index, int(now - file.age)
        visit = self._visits.get(second)
        if visit is None:
            visit = self._visits[second] = Visit(now - file.age)
        entry = index.get(file.key[:HASH_BYTES])
        if entry is None:
            table = index.tables.table_for(Shard(file.key[HASH_BYTES:], file.size))
            entry = index.entry(file.key[:HASH_BYTES], None, table, visit)
        elif visit.time > entry.visit.time:
            entry.visit = visit
        index.catch_up(entry)
        return entry


def _ref(file: StoredChunk) -> ChunkRef:
    return ChunkRef(file.key, file.parent, file.size, tenant=file.tenant)
