"""The I/O that the cache asks for, and what it knows of each queue that does it."""

from enum import Enum
from typing import NamedTuple, Protocol

from msgspec import Struct

from kvtier.core.chunk import Chunk, Slot
from kvtier.protocol import Message

REMOTE_QUEUE = -1  # disks are numbered from 0
_SPEED_MEMORY_SECONDS = 2.0
_UNMEASURED_SPEED = 1e9
_PAUSE_SECONDS = (0.5, 1.0, 2.0, 4.0)


class Outcome(Enum):
    OK = "ok"
    MISSING = "missing"
    CORRUPT = "corrupt"
    FULL = "full"
    ERROR = "error"
    TIMEOUT = "timeout"


class ChunkRef(NamedTuple):
    """A chunk as the I/O threads see it."""

    key: bytes
    parent: bytes
    size: int
    offset: int = 0

    @classmethod
    def of(cls, chunk: Chunk, slot: Slot | None = None) -> "ChunkRef":
        parent = chunk.parent.key if chunk.parent else b""
        return cls(chunk.key, parent, chunk.size, slot.offset if slot else 0)


class Op(Struct, eq=False, kw_only=True):
    queue: int
    started: float
    outcome: Outcome = Outcome.OK  # set by the I/O thread
    void: bool = False  # overdue or overtaken by a clear: its result must not be used


class Read(Op):
    ref: ChunkRef
    chunk: Chunk
    slot: Slot


class Write(Op):
    refs: list[ChunkRef]
    held: list[tuple[Chunk, Slot]]
    evicted: list[ChunkRef] = []  # files to delete first


class Delete(Op):
    evicted: list[ChunkRef]


class Probe(Op):
    """Which keys the remote has. Each row is a link's keys; the first `essential` form a prefix."""

    rows: list[list[bytes]]
    essential: int
    found: set[bytes] = set()


class Outside(Protocol):
    """All that the cache can do to the world."""

    def send(self, peer: int, message: Message) -> None: ...

    def submit(self, op: Op) -> None: ...

    def move(self, source: int, target: int, size: int) -> None: ...

    def record(
        self, arrived: float, prompt: int, output: int, prefix_hashes: list[bytes], per: int
    ) -> None:
        """Note a finished request in the trace; `per` is the tokens of a link."""


class Meter:
    """Bytes per second of the time that at least one operation was running."""

    def __init__(self) -> None:
        self.running = 0
        self.total_bytes = 0
        self._bytes = 0.0
        self._seconds = 0.0
        self._updated = 0.0

    def update(self, now: float, change: int = 0, moved: int = 0) -> None:
        if self.running:
            elapsed = now - self._updated
            kept = 0.5 ** (elapsed / _SPEED_MEMORY_SECONDS)
            self._seconds = self._seconds * kept + elapsed
            self._bytes *= kept
        self._bytes += moved
        self.total_bytes += moved
        self.running += change
        self._updated = now

    @property
    def speed(self) -> float | None:
        return self._bytes / self._seconds if self._bytes and self._seconds else None


class Queue:
    """One disk or the remote: what is running there, how fast it is, and a breaker."""

    def __init__(self, number: int, read_depth: int, write_depth: int, outside: Outside) -> None:
        self.number = number
        self.read_depth = read_depth
        self.write_depth = write_depth
        self.reads = Meter()
        self.writes = Meter()
        # In the order that they started, so that a simulation can be repeated.
        self.running: dict[Op, None] = {}
        self.overdue: dict[Op, None] = {}
        self.errors = dict.fromkeys([o.value for o in Outcome if o is not Outcome.OK], 0)
        self.failures = 0  # in a row
        self.paused_until = 0.0
        self._outside = outside

    @property
    def hung(self) -> bool:
        """Each overdue operation keeps a thread and a slot, so a few are all it gets."""
        return len(self.overdue) >= self.read_depth

    @property
    def read_speed(self) -> float:
        return self.reads.speed or self.writes.speed or _UNMEASURED_SPEED

    def start(self, op: Op) -> None:
        self.running[op] = None
        self._meter(op, op.started, 1)
        self._outside.submit(op)

    def finish(self, op: Op, now: float) -> None:
        if op in self.overdue:
            del self.overdue[op]
            return
        del self.running[op]
        self._meter(op, now, -1)
        if op.outcome is not Outcome.OK:
            self.errors[op.outcome.value] += 1

    def expire(self, now: float, seconds: float, kind: type[Op] = Op) -> list[Op]:
        """Stop counting on operations that have run too long. Their slots stay pinned."""
        late = [op for op in self.running if now - op.started > seconds and isinstance(op, kind)]
        for op in late:
            del self.running[op]
            self.overdue[op] = None
            self.errors[Outcome.TIMEOUT.value] += 1
            self._meter(op, now, -1)
        return late

    def pause(self, now: float) -> None:
        if now >= self.paused_until:
            self.paused_until = now + _PAUSE_SECONDS[min(self.failures, len(_PAUSE_SECONDS) - 1)]
            self.failures += 1

    def _meter(self, op: Op, now: float, change: int) -> None:
        moved = change < 0 and op.outcome is Outcome.OK and op not in self.overdue
        if isinstance(op, Read):
            self.reads.update(now, change, moved * op.ref.size)
        elif isinstance(op, Write):
            self.writes.update(now, change, moved * sum(ref.size for ref in op.refs))
