"""When chunks come back: the chance of reuse by age, and what keeping a chunk is worth."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

# Ages fall into stages, three to each doubling, from 3 ms to a day and a half.
STAGES = 77
STAGE_ENDS = [0.003125 * 2 ** (stage / 3) for stage in range(STAGES)]
_WIDTHS = [end - start for start, end in zip([0.0, *STAGE_ENDS], STAGE_ENDS, strict=False)]
_STAGE_EDGES = STAGE_ENDS[:-1]  # the last stage also takes every greater age

# The same chance in every stage makes older chunks worth less, so a cold policy acts as LRU.
_COLD_HAZARD = 0.01
_MEMORY = 1000  # visits that a stage remembers; older evidence fades
_POOLED_WEIGHT = 30  # a kind of visit needs this many of its own to outweigh all traffic
_RHYTHM_EVIDENCE = 16  # returns at about one age before more are expected
_LEAD = 1.1
_FIRST_RETURNS = 0.1
_NEARBY = 6  # stages on each side over which a kind is compared with all traffic


def stage_of(age: float) -> int:
    return bisect_right(_STAGE_EDGES, age)


class Curve:
    """A life table for one kind of visit, or for all traffic when it has no `pooled` curve."""

    def __init__(self, pooled: Curve | None = None) -> None:
        self._pooled = pooled
        # The share of a visit that counts as it enters a stage; the rest does as it leaves. Returns
        # leave first, so without this the oldest stage so far would look certain to return. A kind
        # waits for outcomes, or a new one would look dead just before its first returns.
        self._on_entry = 0.0 if pooled else 0.5
        self.reached = [0.0] * STAGES  # visits that came to each stage unused
        self.reused = [0.0] * STAGES  # of those, the ones used in that stage
        self.hazard = [_COLD_HAZARD] * STAGES  # the smoothed ratio of the two
        self.density = [0.0] * STAGES  # hits to expect for each second that a chunk is kept
        self.refit()

    def pass_on(self, stage: int, share: float) -> None:
        entering = share * self._on_entry
        self.reached[stage] += share - entering if stage else share
        self.reached[stage + 1] += entering

    def count_reuse(self, stage: int, share: float) -> None:
        self.reached[stage] += share * (1 - self._on_entry) if stage else share
        self.reused[stage] += share

    def refit(self) -> None:
        for stage, reached in enumerate(self.reached):
            if reached > _MEMORY:
                self.reused[stage] *= _MEMORY / reached
                self.reached[stage] = _MEMORY
        if self._pooled is None:
            prior, weight = [_COLD_HAZARD] * STAGES, 1
        else:
            prior, weight = self._scaled(self._pooled.hazard), _POOLED_WEIGHT
        self.hazard = [
            min(1.0, (reused + weight * guess) / (reached + weight))
            for reused, reached, guess in zip(self.reused, self.reached, prior, strict=True)
        ]
        self.density = _best_densities(self.hazard)

    def chance(self, stage: int, stages: int = STAGES) -> float:
        """That a chunk unused until `stage` is used within so many stages."""
        unused = 1.0
        for hazard in self.hazard[stage : stage + stages]:
            unused *= 1 - hazard
        return 1 - unused

    def is_due(self, stage: int) -> bool:
        """Whether reuse is both likely now and far likelier than it was: a rhythm, not chance."""
        if self.density[stage] <= 2 * self.density[0] or self.chance(stage, 2) <= 0.5:
            return False
        if sum(self.reused[stage : stage + 2]) >= _RHYTHM_EVIDENCE:
            return True
        return self._pooled is not None and self._pooled.is_due(stage)

    def is_near(self, age: float) -> bool:
        """Whether returns begin by a little after this age. Reading sooner only takes up RAM."""
        return self.hazard[stage_of(age * _LEAD)] > _FIRST_RETURNS

    def _scaled(self, pooled: Sequence[float]) -> list[float]:
        """The hazards of all traffic, times how much more this kind is reused at like ages."""
        seen = _nearby_sums(self.reused)
        predicted = _nearby_sums([n * h for n, h in zip(self.reached, pooled, strict=True)])
        return [
            min(1.0, hazard * (hits + 1) / (expected + 1))
            for hazard, hits, expected in zip(pooled, seen, predicted, strict=True)
        ]


def _nearby_sums(values: Sequence[float]) -> list[float]:
    margin = [0.0] * _NEARBY
    totals = list(accumulate([0.0, *margin, *values, *margin]))
    return [high - low for low, high in zip(totals, totals[2 * _NEARBY + 1 :], strict=False)]


def _best_densities(hazards: Sequence[float]) -> list[float]:
    """Hits per second of keeping a chunk from each stage until the best age to give up on it.

    Going from old to young, a stage joins the spans after it for as long as they pay better.
    """
    densities = []
    spans: list[tuple[float, float]] = []  # hits and seconds, for a chunk that enters the span
    for hits, width in zip(reversed(hazards), reversed(_WIDTHS), strict=True):
        seconds = width * (1 - hits / 2)
        while spans and spans[-1][0] * seconds > hits * spans[-1][1]:
            later_hits, later_seconds = spans.pop()
            seconds += (1 - hits) * later_seconds
            hits += (1 - hits) * later_hits
        spans.append((hits, seconds))
        densities.append(hits / seconds)
    return densities[::-1]
