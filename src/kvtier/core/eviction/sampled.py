"""A ranking for scores that change with time, which no heap could keep in order."""

import random
from collections.abc import Callable, Iterator
from itertools import chain
from zlib import crc32

from kvtier.core.eviction.base import Ranking, Tail, Visit, any_tail

Score = Callable[[Visit, float], float]

_BIN_SIZE = 12
_SAMPLE = 24
_SHORTLIST = 12
_MOST_BINS = 16  # to search for a full sample, once there is a candidate


class SampledRanking(Ranking[Tail]):
    """Evicts the lowest score among a random sample, the newest tails and earlier runners-up.

    Tails lie in small lists, picked by key. That takes far less memory than a dict, and any
    list is a fair sample.
    """

    def __init__(self, score: Score, rng: random.Random | None = None) -> None:
        self.score = score
        self.victim_score = 0.0  # of the latest tail chosen
        self._bins: list[list[Tail]] = [[]]
        self._count = 0
        self._shortlist: dict[Tail, None] = {}
        self._victim: Visit | None = None  # whose chunks are being evicted
        self._chosen_at = 0.0
        self._random = rng or random.Random(0)

    def add(self, tail: Tail) -> None:
        self._bin(tail).append(tail)
        self._count += 1
        if self._count > _BIN_SIZE * len(self._bins):
            self._split_bin()
        self._shortlist[tail] = None
        if len(self._shortlist) > 2 * _SHORTLIST:
            del self._shortlist[next(iter(self._shortlist))]

    def discard(self, tail: Tail) -> None:
        tails = self._bin(tail)
        if tail in tails:
            tails.remove(tail)
            self._count -= 1
            self._shortlist.pop(tail, None)
            while 3 * self._count < _BIN_SIZE * (len(self._bins) - 1):
                self._merge_bin()

    def worst(self, now: float, evictable: Callable[[Tail], bool] = any_tail) -> Tail | None:
        # The parent of an evicted tail has the same score, so a chain needs only one search.
        if now - self._chosen_at < 1:
            for tail in reversed(self._shortlist):
                if tail.visit is self._victim and evictable(tail):
                    return tail
        candidates = dict.fromkeys([*filter(evictable, self._shortlist), *self._sample(evictable)])
        if not candidates:
            return None
        score = self.score
        ranked = sorted(candidates, key=lambda tail: (score(tail.visit, now), tail.visit.time))
        self._shortlist = dict.fromkeys(reversed(ranked[:_SHORTLIST]))
        self._victim, self._chosen_at = ranked[0].visit, now
        self.victim_score = score(self._victim, now)
        return ranked[0]

    def prefers(self, visit: Visit, tail: Tail, now: float) -> bool:
        score = self.score
        return (score(visit, now), visit.time) >= (score(tail.visit, now), tail.visit.time)

    def __iter__(self) -> Iterator[Tail]:
        return chain.from_iterable(self._bins)

    def part(self) -> Ranking[Tail]:
        return SampledRanking(lambda visit, now: self.score(visit, now), self._random)

    def _sample(self, evictable: Callable[[Tail], bool]) -> list[Tail]:
        sample: list[Tail] = []
        start = self._random.randrange(len(self._bins))
        for step in range(len(self._bins)):
            sample += filter(evictable, self._bins[start - step])
            if len(sample) >= _SAMPLE or (sample and step >= _MOST_BINS):
                break
        return sample

    # Linear hashing: the table grows and shrinks by one bin, so that no call has to rebuild it.

    def _bin(self, tail: Tail) -> list[Tail]:
        count = len(self._bins)
        span = 1 << count.bit_length()
        place = crc32(tail.prefix_hash) % span
        return self._bins[place if place < count else place - span // 2]

    def _split_bin(self) -> None:
        source = _without_top_bit(len(self._bins))
        tails, self._bins[source] = self._bins[source], []
        self._bins.append([])
        for tail in tails:
            self._bin(tail).append(tail)

    def _merge_bin(self) -> None:
        tails = self._bins.pop()
        self._bins[_without_top_bit(len(self._bins))] += tails


def _without_top_bit(number: int) -> int:
    return number - (1 << (number.bit_length() - 1))
