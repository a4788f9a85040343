"""Least recently used, tails first."""

import heapq
import itertools
from collections.abc import Callable, Iterator

from kvtier.core.chunk import Chunk
from kvtier.core.eviction.base import Policy, Ranking

_Entry = tuple[float, int, Chunk]


class LruRanking(Ranking):
    """A heap that is put right lazily, so that a use costs it nothing."""

    def __init__(self) -> None:
        self._heap: list[_Entry] = []
        self._entries: dict[Chunk, _Entry] = {}
        self._tiebreak = itertools.count(0, -1)

    def add(self, tail: Chunk) -> None:
        entry = self._entries[tail] = (tail.visit.time, next(self._tiebreak), tail)
        heapq.heappush(self._heap, entry)

    def discard(self, tail: Chunk) -> None:
        self._entries.pop(tail, None)
        if len(self._heap) > 2 * len(self._entries) + 64:
            self._heap = sorted(self._entries.values())

    def worst(self, now: float, evictable: Callable[[Chunk], bool]) -> Chunk | None:
        found, passed = None, []
        while self._heap and found is None:
            time, _, tail = entry = heapq.heappop(self._heap)
            if self._entries.get(tail) is not entry:
                continue
            if time != tail.visit.time:
                self.add(tail)
                continue
            passed.append(entry)
            if evictable(tail):
                found = tail
        for entry in passed:
            heapq.heappush(self._heap, entry)
        return found

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._entries)


class Lru(Policy):
    def ranking(self, capacity: int) -> Ranking:
        return LruRanking()
