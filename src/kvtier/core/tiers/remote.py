"""A store that others write to as well: it is asked what it has, and trusted for a while."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kvtier.core.index.entry import Chunk, Entry, Trust
from kvtier.core.index.listener import Reason
from kvtier.core.index.shards import bits
from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.core.tiers.lower import LowerTier, TierContext, probe_seconds
from kvtier.core.tiers.ops import Check, ChunkRef, Op, Outcome, Probe, Read, Renew, Write
from kvtier.core.tiers.ram import chunk_of
from kvtier.core.tiers.renewals import Renewals, known
from kvtier.protocol import REMOTE

_PROBE_DEPTH = 8
_START_SECONDS = 10.0
_TRUST_SECONDS = 600.0
_BATCH_BYTES = 32 << 20
_SMALL_READS_BYTES = 256 << 20  # together, so that a slow link still meets their deadline
_BATCH_CHUNKS = 16
_DROPPED_PER_CALL = 256
_MOST_REFUSALS = 8  # of reads or of lookups in a row, before it counts as down
_SHARE_OF_POOL = 1 / 8  # the most that writes to a slow remote can keep from local stores

Answer = Callable[[dict[bytes, float], float], None]


class RemoteTier(LowerTier):
    level = REMOTE
    read_depth = 8
    write_depth = 2
    reserve_seconds = 0.0

    def __init__(self, number: int, context: TierContext, ttl: float, small_reads: int) -> None:
        super().__init__(number, context)
        self._small_reads = small_reads
        self._trust_seconds = min(ttl / 2, _TRUST_SECONDS)
        if context.ages.limit is not None:  # what a write found there may be near its end
            sweep_seconds = max(1.0, context.ages.limit / SWEEPS_PER_LIMIT)
            self._trust_seconds = min(self._trust_seconds, sweep_seconds)
        self.renewals = Renewals()
        self._renewing: dict[Chunk, bool] = {}  # and whether a request has used it
        self._askers: dict[Probe, Answer] = {}
        self._refusals: Counter[type[Op]] = Counter()
        self._refuses_writes = False  # until the queue has been dropped
        self._stalled = False
        self._pinned_bytes = 0
        self._outages = 0  # after each, it may be back empty
        self._starting_until = 0.0

    @property
    def can_probe(self) -> bool:
        return self.readable and len(self._askers) < _PROBE_DEPTH

    @property
    def has_room_to_read(self) -> bool:
        if self.reads.running < self.read_depth:
            return True
        if self.reads.running >= self._small_reads:
            return False
        return sum(op.ref.size for op in self.running if isinstance(op, Read)) < _SMALL_READS_BYTES

    def has(self, entry: Entry, now: float) -> int:
        trust = entry.remote
        return trust.mask if trust and trust.until > now and self.readable else 0

    def can_read(self, chunk: Chunk, now: float) -> bool:
        return bool(self.has(chunk.entry, now) & chunk.bit)

    def ref(self, chunk: Chunk, offset: int) -> ChunkRef:
        return ChunkRef(chunk.key, b"", chunk.shard.size, offset, chunk.entry.tenant.id)

    def connect(self, now: float) -> None:
        """The first check. It also starts the store's client, which may take seconds."""
        self._starting_until = now + _START_SECONDS
        self.check(now)

    def expire(self, now: float) -> None:
        """While its client starts, nothing counts as timed out. Lookups keep their deadline."""
        if now >= self._starting_until:
            super().expire(now)
            return
        for op in list(self._askers):
            if now - op.started > self._deadline(op):
                self._timed_out(op, now)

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
            self._ages.note_stored(entry, stored)
            self.trust(entry, mask, now)

    def trust(self, entry: Entry, mask: int, now: float) -> None:
        self._index.catch_up(entry)
        old = entry.remote
        if old is None or old.until <= now or not old.mask & ~mask:
            refilled = old is not None and old.until > now and old.refilled
            entry.remote = Trust(mask, now + self._trust_seconds, mask, self._outages, refilled)
        else:
            confirmed = mask | self._confirmed(entry, now)
            entry.remote = Trust(old.mask | mask, old.until, confirmed, self._outages, old.refilled)
        self._index.tell_added(entry, mask, REMOTE)

    def distrust(self, entry: Entry, mask: int) -> None:
        old = entry.remote
        if old is not None:
            entry.remote = replace(old, mask=old.mask & ~mask, confirmed=old.confirmed & ~mask)

    def write_behind(self, entry: Entry, mask: int, now: float) -> None:
        """Queue these chunks in RAM, unless it has them."""
        for bit in bits(mask & ~self._confirmed(entry, now)):
            chunk = Chunk(entry, bit)
            if self.readable and not self.will_have(chunk):
                self.queue.add(chunk, now)

    def use(self, entries: Sequence[Entry], now: float) -> None:
        """A request has this prefix, with its windows last."""
        for entry in entries:
            self.write_behind(entry, entry.ram, now)
            if entry.position is entry and known(entry):
                self.renewals.add(entry, now, was_used=True)

    def advance(self, now: float) -> bool:
        more = super().advance(now)
        if not self.queue:
            self._refuses_writes = False
        if self.health.is_open or self._refuses_writes:  # they are queued again at their next use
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
        if not (self._renewing or self.hung):
            self._renew(now)
        while self.queue and self.writes.running < self.write_depth:
            if self.hung or not self.write_health.may_try(now) or not self._write_batch(now):
                return

    def _renew(self, now: float) -> None:
        rows = []
        for position, was_used in self.renewals.next_batch(now).items():
            entries = filter(None, (position, position.windows))
            chunks = [Chunk(entry, bit) for entry in entries for bit in bits(known(entry))]
            chunks = [chunk for chunk in chunks if not self.will_have(chunk)]
            if chunks:
                self._renewing |= dict.fromkeys(chunks, was_used)
                rows.append([self.ref(chunk, 0) for chunk in chunks])
        if rows:
            self._start(Renew(rows, tier=self.number, started=now))

    def _finish_renewal(self, op: Renew, now: float) -> None:
        """Only a use refills the store. If a write did too, a full store would never rest."""
        renewed, self._renewing = self._renewing, {}
        if op.void or not op.missing:
            return
        lost: defaultdict[tuple[Entry, bool], int] = defaultdict(int)  # masks
        for chunk, was_used in renewed.items():
            if chunk.key in op.missing:
                lost[chunk.entry, was_used] |= chunk.bit
        for (entry, was_used), mask in lost.items():
            self._index.catch_up(entry)
            self._lose(entry, mask)
            if was_used:
                self.write_behind(entry, entry.ram & mask, now)

    def _lose(self, entry: Entry, mask: int) -> None:
        """A store that loses them twice is too small for them. They stay confirmed for a while,
        or each use would write them again.
        """
        old = entry.remote
        if old is not None and old.mask & mask:
            confirmed = old.confirmed if old.refilled else old.confirmed & ~mask
            entry.remote = replace(old, mask=old.mask & ~mask, confirmed=confirmed, refilled=True)
            self._index.tell_removed(entry, old.mask & mask, REMOTE, Reason.EVICTED)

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
        # The client has started. What has waited for that gets a moment more.
        self._starting_until = min(self._starting_until, now + probe_seconds(self._timeout))
        if op.outcome is Outcome.REFUSED and isinstance(op, Read | Probe):
            self._refusals[type(op)] += 1
        else:
            del self._refusals[type(op)]
        if op.outcome is Outcome.ERROR or self._refusals[type(op)] >= _MOST_REFUSALS:
            self._go_down(now)
        if isinstance(op, Probe) and op in self._askers:
            self._askers.pop(op)({} if op.void else op.found, now)
        elif isinstance(op, Read) and op.outcome is Outcome.OK:
            if self._stalled and not any(isinstance(each, Read) for each in self.overdue):
                self._stalled = False
                self.reads.forget()  # or its hits would be recomputed long after the stall
        elif isinstance(op, Read) and not op.void:
            self.distrust(op.pin.entries[0], op.pin.masks[0])
        elif isinstance(op, Write):
            self._finish_write(op, now)
        elif isinstance(op, Renew):
            self._finish_renewal(op, now)

    def _finish_write(self, op: Write, now: float) -> None:
        self._pinned_bytes -= sum(ref.size for ref in op.refs)
        if op.outcome in (Outcome.FULL, Outcome.REFUSED):
            self.write_health.fail(now)
            self._refuses_writes = op.outcome is Outcome.REFUSED
        elif op.outcome is Outcome.OK and not op.void:
            self.health.reset_pause()
            for chunk in map(chunk_of, op.pins):
                self.trust(chunk.entry, chunk.bit, now)
                self.renewals.add(chunk.entry.position, now, was_used=False)

    def _timed_out(self, op: Op, now: float) -> None:
        self._go_down(now)
        if isinstance(op, Probe) and op in self._askers:
            self._askers.pop(op)({}, now)

    def _deadline(self, op: Op) -> float:
        """A check connects anew, to every node of a cluster."""
        return max(1.0, self._timeout) if isinstance(op, Check) else super()._deadline(op)

    def _go_down(self, now: float) -> None:
        self._refusals.clear()
        self._stalled = True
        self.health.fail(now)
        self._outages += 1
