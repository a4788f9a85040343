"""The three tiers as one: where a chunk is, and how it gets into RAM."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from kvtier.core.admission import WriteBudget
from kvtier.core.chunk import Chunk, Slot
from kvtier.core.disks import Disks
from kvtier.core.eviction import POLICIES
from kvtier.core.index import Index
from kvtier.core.io import (
    REMOTE_QUEUE,
    ChunkRef,
    Delete,
    Op,
    Outcome,
    Outside,
    Probe,
    Queue,
    Read,
    Write,
)
from kvtier.core.ledger import Ledger, Reason
from kvtier.core.ram import Ram
from kvtier.core.remote import Remote, probe_seconds
from kvtier.protocol import ABSENT, DISK, RAM, REMOTE, TIERS

_READ_FAILURES = {Outcome.CORRUPT: Reason.CHECKSUM, Outcome.MISSING: Reason.EVICTED}
_ERRORS_BEFORE_PAUSE = 3
_WRITE_TIMEOUTS = 6  # nobody waits for a write, so it gets this many times a read's time


class Config(Struct, frozen=True, kw_only=True):
    pool_bytes: int
    segment_bytes: int
    disks: int = 0
    disk_bytes: int = 0
    disk_write_budget: int | None = None
    remote_ttl: float | None = None  # None without a remote
    chunk_size: int = 256
    policy: str = "reuse"
    timeout: float = 5.0


class Storage:
    def __init__(self, config: Config, ledger: Ledger, outside: Outside, now: float) -> None:
        self.index = index = Index(POLICIES[config.policy](), config.pool_bytes, config.disk_bytes)
        self.ram = ram = Ram(index, config.segment_bytes, ledger, outside)
        budget = WriteBudget(config.disk_write_budget, now) if config.disk_write_budget else None
        self.disks = Disks(config.disks, budget, index, ram, ledger, outside)
        self.remote = Remote(config.remote_ttl, index, ram, outside) if config.remote_ttl else None
        self.queues = self.disks.queues + ([self.remote.queue] if self.remote else [])
        self._timeout = config.timeout
        self._ledger = ledger
        self._read_errors = [0] * config.disks
        self._unreadable_until = [0.0] * config.disks

    def source(self, chunk: Chunk, now: float) -> Queue | None:
        """Where a chunk that is not in RAM can be read from."""
        if chunk.disk is not None and self.readable(chunk.disk, now):
            return self.disks.queues[chunk.disk]
        if chunk.remote_until > now and self.remote and self.remote.up:
            return self.remote.queue
        return None

    def readable(self, disk: int, now: float) -> bool:
        return now >= self._unreadable_until[disk] and not self.disks.queues[disk].hung

    def levels(self, chunks: Iterable[Chunk | None], now: float) -> bytes:
        disks = {disk for disk in range(len(self.disks.queues)) if self.readable(disk, now)}
        remote = REMOTE if self.remote and self.remote.up else ABSENT
        return bytes(
            [
                ABSENT
                if chunk is None
                else RAM
                if chunk.slot is not None
                else DISK
                if chunk.disk in disks
                else remote
                if chunk.remote_until > now
                else ABSENT
                for chunk in chunks
            ]
        )

    def read(self, chunk: Chunk, queue: Queue, now: float, keep: bool = True) -> bool:
        """Start a read if RAM has room for it. Without `keep` it only measures the speed."""
        slot = self.ram.allocate(chunk.size, now)
        if slot is None:
            return False
        chunk.claims += 1
        if keep:
            self.ram.filling.add(chunk)
        ref = ChunkRef.of(chunk, slot)
        queue.start(Read(ref, chunk, slot, queue=queue.number, started=now, void=not keep))
        return True

    def install(self, chunk: Chunk, slot: Slot, now: float, transient: bool = False) -> None:
        """The slot now holds the chunk's bytes."""
        self.ram.install(chunk, slot)
        if not transient:
            self.disks.offer(chunk, now)
        if self.remote:
            self.remote.offer(chunk, now)

    def write_through(self, chunks: Iterable[Chunk], now: float) -> None:
        """Give the lower tiers what they lack of a prefix that is in use."""
        for chunk in chunks:
            if chunk.slot is not None:
                if chunk.disk is None:
                    self.disks.offer(chunk, now)
                if self.remote:
                    self.remote.offer(chunk, now)

    def advance(self, now: float) -> None:
        self.disks.advance(now)
        if self.remote:
            self.remote.advance(now)

    def finish(self, op: Op, now: float) -> None:
        self.queues[op.queue].finish(op, now)
        if self.remote and op.queue == REMOTE_QUEUE:
            self.remote.finish(op, now)
            self.index.losses += op.outcome is Outcome.ERROR
        elif isinstance(op, Write | Delete):
            self.disks.finish(op, now)
        if isinstance(op, Read):
            if not op.void:
                self._finish_read(op, op.outcome, now)
            self.ram.unpin(op.slot)
            self.index.release([op.chunk])

    def expire(self, now: float) -> None:
        for queue in self.queues:
            deadlines = (Probe, probe_seconds(self._timeout)), (Read, self._timeout)
            for kind, seconds in (*deadlines, (Op, self._timeout * _WRITE_TIMEOUTS)):
                for op in queue.expire(now, seconds, kind):
                    if isinstance(op, Read) and not op.void:
                        op.void = True
                        self._finish_read(op, Outcome.TIMEOUT, now)
                    if self.remote and queue is self.remote.queue:
                        self.remote.give_up_on(op, now)
                    self.index.losses += 1

    def clear(self, tiers: Collection[str]) -> None:
        """Forget what these tiers hold, and void the I/O that would bring any of it back."""
        ram, disk, remote = (name in tiers for name in TIERS)
        for queue in self.queues:
            cleared = remote if queue.number == REMOTE_QUEUE else disk
            for op in queue.running | queue.overdue:
                if isinstance(op, Read) and not op.void and (ram or cleared):
                    self.ram.filling.remove(op.chunk)
                    op.void = True
                op.void |= cleared
        if disk:
            self.ram.for_disk.clear()
        if remote:
            self.ram.for_remote.clear()
        for chunk in list(self.index.chunks.values()):
            if remote:
                chunk.remote_until = 0
            if ram:
                self.ram.drop(chunk, Reason.CLEARED)
            if disk:
                self.disks.drop(chunk, Reason.CLEARED)
        self.index.losses += 1

    def _finish_read(self, op: Read, outcome: Outcome, now: float) -> None:
        chunk = op.chunk
        self.ram.filling.remove(chunk)
        if outcome is Outcome.OK:
            if op.queue != REMOTE_QUEUE:
                self._read_errors[op.queue] = 0
            self.install(chunk, op.slot, now)
            return
        self.index.losses += 1
        reason = _READ_FAILURES.get(outcome, Reason.LATE)
        if op.queue == REMOTE_QUEUE:
            chunk.remote_until = 0
            self._ledger.note_gone(chunk.key, reason)
            return
        self.disks.drop(chunk, reason)
        if outcome is Outcome.ERROR:
            self._read_errors[op.queue] += 1
            if self._read_errors[op.queue] >= _ERRORS_BEFORE_PAUSE:
                self._unreadable_until[op.queue] = now + self._timeout
