"""What all tiers below RAM have in common: their operations, their speed and their health."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from kvtier.core.effects import Effects
from kvtier.core.index.entry import Chunk, Entry, Hold, SlotState
from kvtier.core.index.holds import Holds
from kvtier.core.index.index import Index
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.tiers.ages import Ages
from kvtier.core.tiers.breaker import Breaker
from kvtier.core.tiers.meter import Meter
from kvtier.core.tiers.ops import Check, ChunkRef, Op, Outcome, Probe, Purge, Read, Write
from kvtier.core.tiers.ram import Ram, chunk_of, slot_of
from kvtier.core.tiers.write_queue import WriteQueue
from kvtier.protocol import RAM

_UNMEASURED_SPEED = 1e9
_SLOW_TIMEOUTS = 6  # what nobody waits for gets this many times a read's time
_ERROR_KINDS = ("missing", "corrupt", "full", "refused", "error", "timeout")
_READ_FAILURES = {
    Outcome.CORRUPT: Reason.CHECKSUM,
    Outcome.MISSING: Reason.EVICTED,
    Outcome.LOST: Reason.LOST,
}


def probe_seconds(timeout: float) -> float:
    """How long a lookup may take. Every cold request waits for one, so less than a read."""
    return max(1.0, timeout / 5)


def search_seconds(timeout: float) -> float:
    """After this long, a probe may stop with what it has found."""
    return probe_seconds(timeout) / 2


@dataclass(frozen=True)
class TierContext:
    """What a lower tier works with."""

    index: Index
    holds: Holds
    ram: Ram
    ages: Ages
    effects: Effects
    timeout: float


class LowerTier(IndexListener, ABC):
    """A disk or a remote store. While `health` is open, it is sent nothing but checks."""

    level: int
    read_depth: int
    write_depth: int
    reserve_seconds: float

    def __init__(self, number: int, context: TierContext) -> None:
        self.number = number
        self.health = Breaker()
        self.write_health = Breaker()  # a tier that refuses writes may still be read
        self.reads = Meter()
        self.writes = Meter()
        self.errors = dict.fromkeys(_ERROR_KINDS, 0)
        self.shed = {"lookup": 0, "write": 0}  # wanted, and never started
        self.queue = WriteQueue(context.holds, self.reserve_seconds)
        self.writing: set[Chunk] = set()
        # In the order that they started, so that a simulation can be repeated.
        self.running: dict[Op, None] = {}
        self.overdue: dict[Op, None] = {}
        self._index = context.index
        self._holds = context.holds
        self._ram = context.ram
        self._ages = context.ages
        self._effects = context.effects
        self._timeout = context.timeout
        self._index.listen(self)
        self._told_readable = True

    @abstractmethod
    def can_read(self, chunk: Chunk, now: float) -> bool: ...

    @abstractmethod
    def ref(self, chunk: Chunk, offset: int) -> ChunkRef: ...

    @abstractmethod
    def _start_work(self, now: float) -> None:
        """Start the writes, and whatever else it has room for."""

    @abstractmethod
    def _finished(self, op: Op, now: float) -> None: ...

    @abstractmethod
    def _timed_out(self, op: Op, now: float) -> None: ...

    @property
    def ops(self) -> tuple[Op, ...]:
        """All that have not ended."""
        return (*self.running, *self.overdue)

    @property
    def hung(self) -> bool:
        """Each overdue operation keeps a thread and a slot, so a few are all it gets."""
        return len(self.overdue) >= self.read_depth

    @property
    def readable(self) -> bool:
        return not self.health.is_open and not self.hung

    @property
    def up(self) -> bool:
        return self.readable

    @property
    def has_room_to_read(self) -> bool:
        return self.reads.running < self.read_depth

    @property
    def read_speed(self) -> float:
        return self.reads.speed or self.writes.speed or _UNMEASURED_SPEED

    @property
    def pending_writes(self) -> int:
        return len(self.queue) + len(self.writing)

    @property
    def is_checking(self) -> bool:
        """One that is overdue does not count: it may hang on a connection that is long dead."""
        return any(isinstance(op, Check) for op in self.running)

    def will_have(self, chunk: Chunk) -> bool:
        return chunk in self.queue or chunk in self.writing

    def is_running(self, kind: type[Op]) -> bool:
        return any(type(op) is kind for op in self.ops)

    def read(self, chunk: Chunk, now: float, only_to_measure: bool = False) -> bool:
        """Start a read. False if RAM has no room for it now."""
        pin = self._ram.begin_fill(self, chunk, SlotState.READING, now)
        if pin is None:
            return False
        ref = self.ref(chunk, slot_of(pin).offset)
        op = Read(ref, pin, chunk.entry.stored, tier=self.number, started=now)
        if only_to_measure:
            self.void(op, Reason.LATE)
        self._start(op)
        return True

    def void(self, op: Op, reason: Reason) -> None:
        op.void = True
        if isinstance(op, Read):
            self._ram.abandon_fill(op.pin, reason)

    def check(self, now: float) -> None:
        self._start(Check(tier=self.number, started=now))

    def advance(self, now: float) -> bool:
        """True if there is more to do at once."""
        if not self.health.is_open:
            self._start_work(now)
        elif self.health.may_try(now) and not self.hung and not self.is_checking:
            self.check(now)
        if self._told_readable != self.readable:
            self._told_readable = self.readable
            self._index.tell_all_changed()
        return self.queue.expire(now)

    def finish(self, op: Op, now: float) -> None:
        succeeded = op.outcome is Outcome.OK
        if op in self.overdue:
            del self.overdue[op]
        else:
            del self.running[op]
            self._stop_meter(op, now, succeeded)
            if not succeeded:
                self.errors["error" if op.outcome is Outcome.LOST else op.outcome.value] += 1
        if isinstance(op, Check) and succeeded:
            self.health.close()
        elif isinstance(op, Check):
            self.health.fail(now)
        elif isinstance(op, Read) and succeeded and not op.void:
            self.health.reset_pause()
            self._ram.finish_fill(op.pin)  # even if it is late: the bytes are good
        elif isinstance(op, Read):
            self._ram.abandon_fill(op.pin, reason_for(op.outcome))
        elif isinstance(op, Write):
            self.writing.difference_update(map(chunk_of, op.pins))
            if succeeded:
                self.write_health.close()
                self.write_health.reset_pause()
        self._finished(op, now)
        for pin in pins_of(op):
            self._holds.release(pin)

    def expire(self, now: float) -> None:
        """Stop counting on operations that have run too long. Their slots stay pinned."""
        for op in list(self.running):
            if isinstance(op, Purge) or now - op.started <= self._deadline(op):
                continue
            del self.running[op]
            self.overdue[op] = None
            self.errors["timeout"] += 1
            self._stop_meter(op, now, succeeded=False)
            if isinstance(op, Read):
                self._ram.abandon_fill(op.pin, Reason.LATE)
            self._timed_out(op, now)

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        if level == RAM:
            queued = len(self.queue)
            self.queue.remove_all(entry, mask)
            self.shed["write"] += queued - len(self.queue)

    def _next_to_write(self) -> Chunk | None:
        while self.queue:
            chunk = self.queue.first()
            self._index.catch_up(chunk.entry)
            if chunk in self.queue:
                return chunk
        return None

    def _begin_write(self, chunk: Chunk) -> tuple[ChunkRef, Hold]:
        pin = self._ram.pin(self, chunk)
        self.queue.remove(chunk)
        self.writing.add(chunk)
        offset, tenant = slot_of(pin).offset, chunk.entry.tenant.id
        return ChunkRef(chunk.key, chunk.parent_key, chunk.shard.size, offset, tenant), pin

    def _start(self, op: Op) -> None:
        self.running[op] = None
        if isinstance(op, Read):
            self.reads.start(op.started)
        elif isinstance(op, Write):
            self.writes.start(op.started)
            if self._ages.limit is not None:
                op.stored = [pin.entries[0].stored for pin in op.pins]
        self._effects.submit(op)

    def _stop_meter(self, op: Op, now: float, succeeded: bool) -> None:
        if isinstance(op, Read):
            self.reads.stop(now, op.ref.size if succeeded else 0)
        elif isinstance(op, Write):
            self.writes.stop(now, sum(ref.size for ref in op.refs) if succeeded else 0)

    def _deadline(self, op: Op) -> float:
        if isinstance(op, Probe | Check):
            return probe_seconds(self._timeout)
        return self._timeout if isinstance(op, Read) else self._timeout * _SLOW_TIMEOUTS


def reason_for(outcome: Outcome) -> Reason:
    """Why a chunk counts as missed when its read ends so."""
    return _READ_FAILURES.get(outcome, Reason.LATE)


def pins_of(op: Op) -> list[Hold]:
    if isinstance(op, Read):
        return [op.pin]
    return op.pins if isinstance(op, Write) else []
