"""Least recently used, tails first."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from kvtier.core.eviction.base import Policy, Ranking, Tail, any_tail

_MOVED_PER_DISCARD = 4

_Item = tuple[float, int, Tail]


class LruRanking(Ranking[Tail]):
    """A heap that is put right lazily, so that a use costs it nothing.

    Once it is mostly stale, its items move to a new one a few at a time.
    """

    def __init__(self) -> None:
        self._heap: list[_Item[Tail]] = []
        self._old_heap: list[_Item[Tail]] = []
        self._items: dict[Tail, _Item[Tail]] = {}
        self._tiebreak = itertools.count(0, -1)

    def add(self, tail: Tail) -> None:
        item = self._items[tail] = (tail.visit.time, next(self._tiebreak), tail)
        heapq.heappush(self._heap, item)

    def discard(self, tail: Tail) -> None:
        self._items.pop(tail, None)
        if not self._old_heap and len(self._heap) > 2 * len(self._items) + 64:
            self._heap, self._old_heap = [], self._heap
        for _ in range(min(_MOVED_PER_DISCARD, len(self._old_heap))):
            item = self._old_heap.pop()
            if self._items.get(item[2]) is item:
                heapq.heappush(self._heap, item)

    def worst(self, now: float, evictable: Callable[[Tail], bool] = any_tail) -> Tail | None:
        found, passed = None, []
        while found is None and (self._heap or self._old_heap):
            time, _, tail = item = self._pop()
            if self._items.get(tail) is not item:
                continue
            if time != tail.visit.time:
                self.add(tail)
                continue
            passed.append(item)
            if evictable(tail):
                found = tail
        for item in passed:
            heapq.heappush(self._heap, item)
        return found

    def __iter__(self) -> Iterator[Tail]:
        return iter(self._items)

    def part(self) -> Ranking[Tail]:
        return LruRanking()

    def _pop(self) -> _Item[Tail]:
        if self._old_heap and (not self._heap or self._old_heap[0] < self._heap[0]):
            return heapq.heappop(self._old_heap)
        return heapq.heappop(self._heap)


class Lru(Policy):
    def ranking(self, capacity: int) -> Ranking[Any]:
        return LruRanking()
