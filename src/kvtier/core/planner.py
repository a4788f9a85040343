"""Which chunks are kept ready in RAM, and in which order the rest are read."""

import bisect
import itertools
from collections.abc import Iterator

from kvtier.core.chunk import Chunk
from kvtier.core.storage import Storage

STAGING_SHARE = 0.7  # of the pool; the rest is left for stores
LOADING, WAITING, EXPECTED = range(3)

Order = tuple[int, int, int]  # one of the three above, vLLM's priority, arrival


class Stream:
    """Claimed chunks that somebody wants in RAM, in order. Those in [head, end) are staged."""

    def __init__(self, engine: str, order: Order, chunks: list[Chunk]) -> None:
        self.engine = engine
        self.order = order
        self.chunks = chunks
        self.head = 0
        self.cursor = 0  # all before it are in RAM or on their way
        self.end = 0
        self.fetched: set[Chunk] = set()
        self._bytes_before = [0, *itertools.accumulate([chunk.size for chunk in chunks])]
        cold = [0 if chunk.slot else chunk.size for chunk in chunks]
        self._cold_before = [0, *itertools.accumulate(cold)]

    def __lt__(self, other: "Stream") -> bool:
        return self.order < other.order

    @property
    def wanted_bytes(self) -> int:
        return self._bytes_before[-1] - self._bytes_before[self.head]

    @property
    def unread_bytes(self) -> int:
        return self._cold_before[-1] - self._cold_before[self.cursor]

    def stage(self, allowance: float, at_least: int = 0) -> int:
        """Stage as much as the allowance pays for, revoking the rest. Returns the cost."""
        before = self._bytes_before[self.head]
        end = bisect.bisect_right(self._bytes_before, before + max(allowance, 0)) - 1
        end = min(max(end, self.head + at_least), len(self.chunks))
        for chunk in self.chunks[self.end : end]:
            chunk.staged += 1
        for chunk in self.chunks[end : self.end]:
            chunk.staged -= 1
        self.end, self.cursor = end, min(self.cursor, end)
        return self._bytes_before[end] - before

    def pop(self) -> None:
        """The first chunk has been handed to its reader."""
        if self.head < self.end:
            self.chunks[self.head].staged -= 1
        self.head += 1
        self.end, self.cursor = max(self.end, self.head), max(self.cursor, self.head)


class Planner:
    """Stages streams in queue order, within a budget that engines share evenly."""

    def __init__(self, storage: Storage) -> None:
        self.staged: list[Stream] = []  # in the order that they are read
        self._storage = storage
        self._queues: dict[str, list[Stream]] = {}
        self._stale = False
        self._losses = 0

    def __iter__(self) -> Iterator[Stream]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, stream: Stream) -> None:
        bisect.insort(self._queues.setdefault(stream.engine, []), stream)
        self._stale = True

    def remove(self, stream: Stream) -> None:
        stream.stage(0)
        queue = self._queues[stream.engine]
        del queue[queue.index(stream, bisect.bisect_left(queue, stream))]
        if not queue:
            del self._queues[stream.engine]
        self._stale = True

    def pop(self, stream: Stream) -> None:
        stream.pop()
        self._stale = True

    def bytes_ahead(self, order: Order) -> int:
        return sum(stream.unread_bytes for stream in self if stream.order < order)

    def read(self, now: float) -> None:
        if self._losses != self._storage.index.losses:
            self._losses = self._storage.index.losses
            for stream in self.staged:
                stream.cursor = stream.head
        for stream in self.staged:
            if not self._read(stream, now):
                break

    def restage(self) -> None:
        if not self._stale:
            return
        self._stale = False
        budget = self._storage.index.ram.capacity * STAGING_SHARE
        demands = sorted(
            (_demand(queue, budget), engine)
            for engine, queue in self._queues.items()
            if queue[0].order[0] != EXPECTED
        )
        ranked: list[tuple[int, int, Stream]] = []
        for position, (_, engine) in enumerate(demands):
            # Modest engines come first, so that what they leave goes to the others.
            share = budget / (len(demands) - position)
            budget -= self._stage(self._queues[engine], share, ranked)
        for queue in self._queues.values():
            if queue[0].order[0] == EXPECTED:
                self._stage(queue, budget, ranked)
        staged = [stream for _, _, stream in sorted(ranked)]
        for stream in set(self.staged).difference(staged):
            stream.stage(0)
        self.staged = staged

    @staticmethod
    def _stage(queue: list[Stream], share: float, ranked: list[tuple[int, int, Stream]]) -> int:
        spent = 0
        for rank, stream in enumerate(queue):
            loading = stream.order[0] == LOADING
            if share <= spent and not loading:
                break
            spent += stream.stage(share - spent, at_least=int(loading))
            ranked.append((stream.order[0], 0 if loading else rank, stream))
            if stream.end < len(stream.chunks):
                share = 0  # nobody behind it overtakes
        return spent

    def _read(self, stream: Stream, now: float) -> bool:
        """Start the stream's next reads. False if RAM has no room for now."""
        storage = self._storage
        while stream.cursor < stream.end:
            chunk = stream.chunks[stream.cursor]
            if chunk.slot is None and chunk not in storage.ram.filling:
                queue = storage.source(chunk, now)
                if queue is None or queue.reads.running >= queue.read_depth:
                    break
                if not storage.read(chunk, queue, now):
                    return False
                stream.fetched.add(chunk)
            stream.cursor += 1
        return True


def _demand(queue: list[Stream], enough: float) -> float:
    total = 0
    for stream in queue:
        total += stream.wanted_bytes
        if total >= enough:
            return enough
    return total
