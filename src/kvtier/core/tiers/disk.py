"""One disk: it is scanned, then written, and it may be wiped or lost at any time."""

from __future__ import annotations

from enum import Enum, auto
from typing import Protocol

from kvtier.core.index.entry import Chunk, Entry, File
from kvtier.core.index.listener import Reason
from kvtier.core.index.shards import bits
from kvtier.core.tiers.breaker import Breaker
from kvtier.core.tiers.deletions import Deletions
from kvtier.core.tiers.lower import LowerTier, TierContext, reason_for
from kvtier.core.tiers.ops import (
    Check,
    ChunkRef,
    Delete,
    Op,
    Outcome,
    Purge,
    Read,
    Scan,
    StoredChunk,
    Wipe,
    Write,
)
from kvtier.core.tiers.ram import chunk_of
from kvtier.core.tiers.suspects import Suspects
from kvtier.protocol import DISK

_ERRORS_BEFORE_PAUSE = 3
_YIELD_TO_READS_SECONDS = 0.5
_TRIED_PER_CALL = 32
_MOST_UNINDEXED = 4096  # files that a scan may be ahead of the index


class DiskState(Enum):
    WIPING = auto()
    SCANNING = auto()  # no writes yet: the quota is not known to hold until all is counted
    READY = auto()


class DiskOwner(Protocol):
    """What concerns all disks together."""

    def book_room(self, chunk: Chunk, now: float) -> bool: ...

    def finish_write(self, disk: DiskTier, op: Write, now: float) -> None: ...

    def drop(self, entry: Entry, mask: int, reason: Reason, delete: bool = True) -> None: ...

    def forget(self, disk: DiskTier) -> None: ...


class DiskTier(LowerTier):
    level = DISK
    read_depth = 6
    write_depth = 3
    reserve_seconds = 2.0

    def __init__(self, number: int, context: TierContext, owner: DiskOwner) -> None:
        super().__init__(number, context)
        self.state = DiskState.SCANNING
        self.file = File(number)  # shared by all that have the usual name
        self.unindexed: list[StoredChunk] = []
        self.deletions = Deletions()
        self.suspects = Suspects()
        self._must_purge = True  # an earlier server may have been killed during a clear
        self.failed_clears = 0
        self.bytes_at_start = 0  # that its first scan has found
        self.is_first_scan = True
        self._upkeep = Breaker()  # of scans, wipes and purges
        self._owner = owner
        self._cursor: int | None = 0
        self._read_errors = 0  # in a row
        self._stalled = False
        self._is_lost = False

    @property
    def up(self) -> bool:
        return self.readable and not (self.write_health.is_open or self._is_stuck)

    @property
    def recovering(self) -> bool:
        return self.state is DiskState.SCANNING and self.readable and not self._is_stuck

    @property
    def is_purging(self) -> bool:
        return self._must_purge or self.is_running(Purge)

    @property
    def _is_stuck(self) -> bool:
        return self._upkeep.is_open and self.state is not DiskState.READY

    @property
    def degraded(self) -> bool:
        """Whether any of its files may be out of reach."""
        return bool(self.suspects.avoided) or not self.readable

    def takes_writes(self, now: float) -> bool:
        """Now, or as soon as it has been scanned."""
        failing = self.health.is_open or self._is_stuck or len(self.overdue) >= self.write_depth
        return not failing and self.write_health.may_try(now)

    def files_of(self, entry: Entry) -> int:
        mask = 0
        for bit, file in zip(bits(entry.disk), entry.files, strict=True):
            if file.disk == self.number:
                mask |= bit
        return mask

    def out_of_reach(self, entry: Entry) -> int:
        return self.suspects.avoided.get(entry, 0) if self.readable else self.files_of(entry)

    def can_read(self, chunk: Chunk, now: float) -> bool:
        if not chunk.on_disk or chunk.entry.file(chunk.bit).disk != self.number:
            return False
        return not self.out_of_reach(chunk.entry) & chunk.bit

    def ref(self, chunk: Chunk, offset: int = 0) -> ChunkRef:
        file = chunk.entry.file(chunk.bit)
        parent = chunk.parent_key if file.parent_key is None else file.parent_key
        tenant = chunk.entry.tenant.id if file.tenant is None else file.tenant
        return ChunkRef(chunk.key, parent, chunk.shard.size, offset, tenant)

    def file_for(self, chunk: Chunk, parent_key: bytes, tenant: bytes) -> File:
        """A first position's name is kept too, as the entry may yet be given a parent."""
        if tenant != chunk.entry.tenant.id:
            return File(self.number, parent_key, tenant)
        parent = chunk.entry.position.parent
        if parent and parent_key.startswith(parent.prefix_hash) and parent_key == chunk.parent_key:
            return self.file
        return File(self.number, parent_key)

    def wipe(self) -> None:
        self._start_over(DiskState.WIPING)

    def expire(self, now: float) -> None:
        super().expire(now)
        for chunk in self.suspects.take_due(now):
            self._index.tell_added(chunk.entry, chunk.bit, DISK)

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        super().removed(entry, mask, level, reason)
        if level == DISK and self.suspects:
            for bit in bits(mask):
                self.suspects.remove(Chunk(entry, bit))

    def _start_over(self, state: DiskState) -> None:
        for op in self.ops:
            if isinstance(op, Scan | Wipe):
                op.void = True
        self.state, self._cursor, self.unindexed = state, 0, []
        self._upkeep = Breaker()
        self.is_first_scan = False

    # Starting work.

    def _start_work(self, now: float) -> None:
        if self._upkeep.may_try(now) and not self.hung:
            if self.state is DiskState.SCANNING:
                self._scan(now)
            elif self.state is DiskState.WIPING:
                if not self.is_running(Wipe):
                    self._start(Wipe(tier=self.number, started=now))
            elif self._must_purge and not self.is_running(Purge):
                self._must_purge = False
                self._start(Purge(tier=self.number, started=now))
        if self.queue and self.state is DiskState.READY and self.takes_writes(now):
            self._start_writes(now)
        if self.deletions.is_due(now) and not self.is_running(Delete):
            self._start(Delete(evicted=self.deletions.take(now), tier=self.number, started=now))

    def _scan(self, now: float) -> None:
        if self._cursor is None:
            if not self.unindexed:
                self.state, self.is_first_scan = DiskState.READY, False
                self._index.disk.shares.sort_by_last_use()
        elif len(self.unindexed) < _MOST_UNINDEXED and not self.is_running(Scan):
            self._start(Scan(self._cursor, tier=self.number, started=now))

    def _start_writes(self, now: float) -> None:
        depth = 1 if self.write_health.is_open else self.write_depth
        for _ in range(_TRIED_PER_CALL):
            if not self.queue or self.writes.running >= depth:
                return
            lag = self.queue.lag(now)
            if self.reads.running and lag <= _YIELD_TO_READS_SECONDS:
                return
            chunk = self._next_to_write()
            if chunk is None:
                return
            clash = chunk.key in self.deletions  # the new file could be deleted
            if clash and lag < self.reserve_seconds:
                return
            if clash or not self._owner.book_room(chunk, now):
                self.queue.remove(chunk)
                continue
            ref, pin = self._begin_write(chunk)
            evicted = self.deletions.take(now)
            self._start(Write([ref], [pin], evicted=evicted, tier=self.number, started=now))

    # Results.

    def _finished(self, op: Op, now: float) -> None:
        if isinstance(op, Delete):
            self.deletions.finish(op.evicted, op.undeleted, now)
        if op.outcome is Outcome.LOST and not self._is_lost:
            self._lose(now)
        if isinstance(op, Write):
            self._owner.finish_write(self, op, now)
        elif isinstance(op, Read):
            self._finish_read(op, now)
        elif isinstance(op, Scan | Wipe | Purge):
            self._finish_upkeep(op, now)
        elif isinstance(op, Check) and op.outcome is Outcome.OK:
            if self._is_lost:
                self.write_health = Breaker()
            self._read_errors, self._is_lost = 0, False

    def _finish_read(self, op: Read, now: float) -> None:
        chunk = chunk_of(op.pin)
        self.suspects.remove(chunk)
        if op.outcome is Outcome.OK:
            self._read_errors = 0
            if self._stalled and not self.overdue:
                self._stalled = False
                self.reads.forget()  # or its hits would be recomputed long after the stall
        elif op.void or not self.is_indexed(op.ref, chunk):
            return
        elif op.outcome in (Outcome.MISSING, Outcome.CORRUPT):
            self._owner.drop(chunk.entry, chunk.bit, reason_for(op.outcome))
        else:
            self.suspects.add(chunk, now, hangs=False)
            self._read_errors += 1
            if self._read_errors >= _ERRORS_BEFORE_PAUSE:
                self.health.fail(now)

    def is_indexed(self, ref: ChunkRef, chunk: Chunk) -> bool:
        """Whether the index still has the chunk in this very file."""
        self._index.catch_up(chunk.entry)
        return bool(self.files_of(chunk.entry) & chunk.bit) and self.ref(chunk, ref.offset) == ref

    def _finish_upkeep(self, op: Scan | Wipe | Purge, now: float) -> None:
        if op.outcome is not Outcome.OK:
            if isinstance(op, Purge):
                self._must_purge = True
            if not op.void:
                self._upkeep.fail(now)
                if isinstance(op, Wipe | Purge) and op.outcome is not Outcome.LOST:
                    self.failed_clears += 1
            return
        if op.void or isinstance(op, Purge):
            return
        self._upkeep.close()
        if isinstance(op, Scan):
            self._cursor = op.cursor
            self.unindexed += op.found
        else:
            self.state, self._must_purge = DiskState.READY, True
            self.write_health = Breaker()  # if it was full, there is room now

    def _timed_out(self, op: Op, now: float) -> None:
        if isinstance(op, Read):
            self._stalled = True
            if not op.void:
                self.suspects.add(chunk_of(op.pin), now, hangs=True)

    def _lose(self, now: float) -> None:
        """Its files are forgotten, not deleted. A scan finds them again if they come back."""
        self._is_lost = True
        self.health.fail(now)
        if self.state is DiskState.WIPING:
            return
        self._start_over(DiskState.SCANNING)
        self._owner.forget(self)
