"""Evict what is expected to give the fewest hits for the time it would take up space."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvtier.core.eviction.base import Policy, Ranking, Visit
from kvtier.core.eviction.history import History
from kvtier.core.eviction.lru import LruRanking
from kvtier.core.eviction.model import KnownVisit, Model
from kvtier.core.eviction.sampled import SampledRanking, Score
from kvtier.core.eviction.shadow import Shadow
from kvtier.protocol import Stop

_MIN_HISTORY = 4096  # chains
_CHUNKS_PER_RECORD = 48  # beyond that minimum, history grows with the largest tier
_SHADOW_SLOTS = 1024  # with fewer, luck decides a close duel
_DUEL_HALF_LIFE = 8  # in tier capacities of requested bytes
_DUEL_MARGIN = 1 / 4  # of the tier. Where little hits, one lucky prompt would decide it


class _GuardedRanking(SampledRanking[Any]):
    """Follows the learned score, except while LRU misses clearly less in a pair of shadows."""

    def __init__(self, learned: Score, capacity: int) -> None:
        super().__init__(learned)
        self._learned = learned
        self.resize(capacity)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._learned_shadow = Shadow(SampledRanking(self._learned), capacity, _SHADOW_SLOTS)
        self._lru_shadow = Shadow(LruRanking(), capacity, _SHADOW_SLOTS)
        self._lead = 0.0  # bytes that the learned score has lately saved over LRU

    @property
    def follows_lru(self) -> bool:
        return self._lead < -_DUEL_MARGIN * self.capacity

    def duel(self, sample: Sequence[bytes], chunk_bytes: int, visit: Visit) -> Sequence[bytes]:
        """Serve a request in both shadows. Gives the keys that they sampled."""
        sample = self._lru_shadow.sample(sample, chunk_bytes)
        if sample:
            size = self._lru_shadow.entry_bytes(chunk_bytes)
            self._lead *= 0.5 ** (len(sample) * size / self.capacity / _DUEL_HALF_LIFE)
            self._lead += size * len(self._lru_shadow.serve(sample, chunk_bytes, visit))
            self._lead -= size * len(self._learned_shadow.serve(sample, chunk_bytes, visit))
            self.score = _recency if self.follows_lru else self._learned
        return sample


class Reuse(Policy):
    def __init__(self) -> None:
        self._model = Model()
        self._history = History(self._model)
        self._tiers: list[_GuardedRanking] = []  # smallest first

    def ranking(self, capacity: int) -> Ranking[Any]:
        if not capacity:
            return SampledRanking(self._density)
        ranking = _GuardedRanking(self._density, capacity)
        self._tiers = sorted([*self._tiers, ranking], key=lambda tier: tier.capacity)
        return ranking

    def resize(self, ranking: Ranking[Any], capacity: int) -> None:
        if isinstance(ranking, _GuardedRanking):
            ranking.resize(capacity)
            self._tiers.sort(key=lambda tier: tier.capacity)

    def visit(self, keys: Sequence[bytes], chunk_bytes: int, now: float) -> Visit:
        if not keys or chunk_bytes <= 0:
            return Visit(now)
        chunks = self._tiers[-1].capacity // chunk_bytes if self._tiers else 0
        visit = self._history.visit(keys, now, max(_MIN_HISTORY, chunks // _CHUNKS_PER_RECORD))
        for tier in self._tiers:
            keys = tier.duel(keys, chunk_bytes, visit)
        return visit

    def end(self, visit: Visit, output_tokens: int, stop: Stop, now: float) -> None:
        if isinstance(visit, KnownVisit):
            self._model.end(visit, output_tokens, stop, now)

    def worth(self, visit: Visit, now: float) -> float:
        return self._model.worth(visit, now)

    def expected(self, now: float) -> Iterator[bytes]:
        """A chain stays due until it is worth far more than what it would evict."""
        self._history.age(now)
        due = self._history.due(now)
        if not (due and self._tiers) or self._tiers[0].follows_lru:
            return
        bar = self._promotion_bar(now)
        for key, visit in due:
            if self._density(visit, now) > bar and visit.outlook.is_near(now - visit.time):
                self._history.take_due(key)
                yield key
                bar = self._promotion_bar(now)

    def _promotion_bar(self, now: float) -> float:
        ram = self._tiers[0]
        if ram.victim_score:  # until the first eviction there is room
            ram.worst(now)
        return 2 * ram.victim_score

    def _density(self, visit: Visit, now: float) -> float:
        return self._model.density(visit, now)


def _recency(visit: Visit, now: float) -> float:
    return 0.0  # equal scores go oldest first
