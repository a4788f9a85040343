"""A store that others write to as well: it is asked what it has, and trusted for a while."""

from collections.abc import Callable

from kvtier.core.index.entry import Chunk, Entry, Trust
from kvtier.core.index.shards import bits
from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.core.tiers.lower import LowerTier, Parts
from kvtier.core.tiers.ops import ChunkRef, Op, Outcome, Probe, Read, Write
from kvtier.core.tiers.ram import chunk_of
from kvtier.protocol import REMOTE

_PROBE_DEPTH = 8
_TRUST_SECONDS = 600.0
_BATCH_BYTES = 32 << 20
_BATCH_CHUNKS = 16
_DROPPED_PER_CALL = 256
_SHARE_OF_POOL = 1 / 8  # the most that writes to a slow remote can keep from local stores

Answer = Callable[[dict[bytes, float], float], None]


class RemoteTier(LowerTier):
    level = REMOTE
    read_depth = 8
    write_depth = 2
    reserve_seconds = 0.0

    def __init__(self, number: int, parts: Parts, ttl: float) -> None:
        super().__init__(number, parts)
        self._trust_seconds = min(ttl / 2, _TRUST_SECONDS)
        if parts.ages.limit is not None:  # what a write found there may be near its end
            self._trust_seconds = min(
                self._trust_seconds, max(1.0, parts.ages.limit / SWEEPS_PER_LIMIT)
            )
        self._askers: dict[Probe, Answer] = {}
        self._pinned_bytes = 0
        self._outages = 0  # after each, it may be back empty

    @property
    def can_probe(self) -> bool:
        return self.readable and len(self._askers) < _PROBE_DEPTH

    def has(self, entry: Entry, now: float) -> int:
        trust = entry.remote
        return trust.mask if trust and trust.until > now and self.readable else 0

    def can_read(self, chunk: Chunk, now: float) -> bool:
        return bool(self.has(chunk.entry, now) & chunk.bit)

    def ref(self, chunk: Chunk, offset: int) -> ChunkRef:
        return ChunkRef(chunk.key, b"", chunk.shard.size, offset, chunk.entry.tenant.id)

    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes, now: float, answer: Answer
    ) -> None:
        """`answer` is called once, within the deadline, with the keys there and their ages."""
        op = Probe(rows, essential, tenant, tier=self.number, started=now)
        self._askers[op] = answer
        self._start(op)

    def found(self, entry: Entry, mask: int, age: float, now: float) -> None:
        """A probe has seen these chunks there."""
        stored = self._ages.unix_time - age
        if stored >= self._ages.cutoff:
            self._index.catch_up(entry)
            self._ages.date(entry, stored)
            self.trust(entry, mask, now)

    def trust(self, entry: Entry, mask: int, now: float) -> None:
        self._index.catch_up(entry)
        old = entry.remote
        if old is None or old.until <= now or not old.mask & ~mask:
            entry.remote = Trust(mask, now + self._trust_seconds, mask, self._outages)
        else:
            confirmed = mask | self._confirmed(entry, now)
            entry.remote = Trust(old.mask | mask, old.until, confirmed, self._outages)
        self._index.tell_added(entry, mask, REMOTE)

    def distrust(self, entry: Entry, mask: int) -> None:
        old = entry.remote
        if old is not None:
            entry.remote = Trust(old.mask & ~mask, old.until, old.confirmed & ~mask, old.outage)

    def write_behind(self, entry: Entry, mask: int, now: float) -> None:
        """Queue these chunks in RAM, unless it has them."""
        for bit in bits(mask & ~self._confirmed(entry, now)):
            chunk = Chunk(entry, bit)
            if self.readable and not self.will_have(chunk):
                self.queue.add(chunk, now)

    def advance(self, now: float) -> bool:
        more = super().advance(now)
        if self.health.is_open:  # they are queued again when they are next used
            for _ in range(min(len(self.queue), _DROPPED_PER_CALL)):
                self.queue.remove(self.queue.first())
                self.shed["write"] += 1
            more |= bool(self.queue)
        return more

    def _confirmed(self, entry: Entry, now: float) -> int:
        trust = entry.remote
        if trust is None or trust.until <= now or trust.outage != self._outages:
            return 0
        return trust.confirmed

    def _start_work(self, now: float) -> None:
        while self.queue and self.writes.running < self.write_depth:
            if self.hung or not self.write_health.may_try(now) or not self._write_batch(now):
                return

    def _write_batch(self, now: float) -> bool:
        op = Write([], [], tier=self.number, started=now)
        allowed, size = self._index.ram.capacity * _SHARE_OF_POOL, 0
        while size < _BATCH_BYTES and len(op.refs) < _BATCH_CHUNKS:
            chunk = self._next_to_write()
            if chunk is None:
                break
            if self._pinned_bytes and self._pinned_bytes + chunk.shard.size > allowed:
                break
            ref, pin = self._begin_write(chunk)
            op.refs.append(ref)
            op.pins.append(pin)
            self._pinned_bytes += ref.size
            size += ref.size
        if op.refs:
            self._start(op)
        return bool(op.refs)

    def _finished(self, op: Op, now: float) -> None:
        if op.outcome is Outcome.ERROR:
            self._go_down(now)
        if isinstance(op, Probe) and op in self._askers:
            self._askers.pop(op)({} if op.void else op.found, now)
        elif isinstance(op, Read) and op.outcome is not Outcome.OK and not op.void:
            self.distrust(op.pin.entries[0], op.pin.masks[0])
        elif isinstance(op, Write):
            self._finish_write(op, now)

    def _finish_write(self, op: Write, now: float) -> None:
        self._pinned_bytes -= sum(ref.size for ref in op.refs)
        if op.outcome is Outcome.FULL:
            self.write_health.fail(now)
        elif op.outcome is Outcome.OK and not op.void:
            self.health.reset_pause()
            for chunk in map(chunk_of, op.pins):
                self.trust(chunk.entry, chunk.bit, now)

    def _timed_out(self, op: Op, now: float) -> None:
        self._go_down(now)
        if isinstance(op, Probe):
            self._askers.pop(op)({}, now)

    def _go_down(self, now: float) -> None:
        self.health.fail(now)
        self._outages += 1
