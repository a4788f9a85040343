"""The remote tier: lookups, writes that go behind, and the breaker."""

from collections.abc import Callable

from kvtier.core.chunk import Chunk, Slot
from kvtier.core.index import Index
from kvtier.core.io import REMOTE_QUEUE, ChunkRef, Op, Outcome, Outside, Probe, Queue, Write
from kvtier.core.ram import Ram

READ_DEPTH = 8
WRITE_DEPTH = 2
PROBE_DEPTH = 8
_TRUST_SECONDS = 600.0
_BATCH_BYTES = 32 << 20
_BATCH_CHUNKS = 16
_SHARE_OF_POOL = 1 / 8  # the most that writes to a slow remote can keep from local stores


def probe_seconds(timeout: float) -> float:
    """How long a lookup may take. Every cold request waits for one, so less than a read."""
    return max(1.0, timeout / 5)


class Remote:
    def __init__(self, ttl: float, index: Index, ram: Ram, outside: Outside) -> None:
        self.queue = Queue(REMOTE_QUEUE, READ_DEPTH, WRITE_DEPTH, outside)
        self.down = False
        self._trust = min(ttl / 2, _TRUST_SECONDS)
        self._index = index
        self._ram = ram
        self._askers: dict[Probe, Callable[[set[bytes], float], None]] = {}
        self._writing: set[Chunk] = set()
        self._pinned_bytes = 0
        self._writes_paused_until = 0.0
        self._doubted_until = 0.0  # trust that ends by then dates from before an outage

    @property
    def pending(self) -> int:
        return len(self._ram.for_remote) + len(self._writing)

    @property
    def up(self) -> bool:
        return not self.down and not self.queue.hung

    @property
    def can_probe(self) -> bool:
        return self.up and len(self._askers) < PROBE_DEPTH

    def probe(
        self,
        rows: list[list[bytes]],
        essential: int,
        now: float,
        answer: Callable[[set[bytes], float], None],
    ) -> None:
        """`answer` is called once, within the deadline, with the keys that are there."""
        op = Probe(rows, essential, queue=REMOTE_QUEUE, started=now)
        self._askers[op] = answer
        self.queue.start(op)

    def check(self, now: float) -> None:
        """An empty probe, not a request, finds out whether the remote is there."""
        self.probe([], 0, now, lambda found, now: None)

    def trust(self, chunk: Chunk, now: float) -> None:
        chunk.remote_until = now + self._trust

    def offer(self, chunk: Chunk, now: float) -> None:
        there = chunk.remote_until > max(now, self._doubted_until)
        if self.up and chunk.slot and not there and chunk not in self._writing:
            self._ram.for_remote.setdefault(chunk, now)

    def advance(self, now: float) -> None:
        queue = self.queue
        if self.down:
            if now >= queue.paused_until and not self._askers and not queue.hung:
                self.check(now)
            return
        while self.up and now >= self._writes_paused_until and queue.writes.running < WRITE_DEPTH:
            held = self._take_batch()
            if not held:
                break
            refs = [ChunkRef.of(chunk, slot) for chunk, slot in held]
            queue.start(Write(refs, held, queue=REMOTE_QUEUE, started=now))

    def finish(self, op: Op, now: float) -> None:
        if op.outcome is Outcome.ERROR:
            self.trip(now)
        if isinstance(op, Probe) and (answer := self._askers.pop(op, None)):
            if op.outcome is Outcome.OK and not op.rows:
                self.down = False
            answer(set() if op.void else op.found, now)
        elif isinstance(op, Write):
            if op.outcome is Outcome.FULL:
                self._writes_paused_until = now + 1
            for chunk, slot in op.held:
                if op.outcome is Outcome.OK and not op.void:
                    self.trust(chunk, now)
                self._writing.remove(chunk)
                self._pinned_bytes -= slot.size
                self._ram.unpin(slot)
                self._index.release([chunk])
        if op.outcome is Outcome.OK and not isinstance(op, Probe) and not op.void:
            self.queue.failures = 0

    def give_up_on(self, op: Op, now: float) -> None:
        self.trip(now)
        if isinstance(op, Probe):
            self._askers.pop(op)(set(), now)

    def trip(self, now: float) -> None:
        self.down = True
        self.queue.pause(now)
        self._doubted_until = now + self._trust  # it may come back empty
        self._ram.for_remote.clear()  # they are offered again when they are next used

    def _take_batch(self) -> list[tuple[Chunk, Slot]]:
        waiting, size = self._ram.for_remote, 0
        held: list[tuple[Chunk, Slot]] = []
        while waiting and size < _BATCH_BYTES and len(held) < _BATCH_CHUNKS:
            chunk = next(iter(waiting))
            slot = chunk.slot
            assert slot is not None
            allowed = self._index.ram.capacity * _SHARE_OF_POOL
            if self._pinned_bytes and self._pinned_bytes + slot.size > allowed:
                break
            del waiting[chunk]
            chunk.claims += 1
            self._ram.pin(slot)
            self._writing.add(chunk)
            self._pinned_bytes += slot.size
            size += slot.size
            held.append((chunk, slot))
        return held
