"""What to expect of visits with the same traits, and what keeping their chunks is worth."""

from array import array
from collections.abc import Iterable, Sequence
from operator import mul

from kvtier.core.eviction.curve import (
    STAGE_WIDTHS,
    STAGES,
    Curve,
    Factor,
    chance,
    stage_and_part,
    stage_of,
)

_RHYTHM_EVIDENCE = 16  # returns at about one age before more are expected
_LEAD = 1.1
_FIRST_RETURNS = 0.1


class Outlook:
    """The hazards of all traffic, times a factor for each trait."""

    __slots__ = ("__weakref__", "_pooled", "density", "factors", "fitted", "hazard")

    def __init__(self, pooled: Curve, factors: tuple[Factor, ...], fitted: int) -> None:
        self._pooled = pooled
        self.factors = factors
        self.refit(fitted)

    def refit(self, fitted: int) -> None:
        hazards = hazards_with(self._pooled, self.factors)
        self.fitted = fitted  # how many visits there had been
        self.hazard = array("f", hazards)
        self.density = array("f", _best_densities(hazards))

    def density_at(self, age: float) -> float:
        """Hits to expect for each second that a chunk is kept."""
        stage, part = stage_and_part(age)
        density = self.density[stage]
        if 0 < stage < STAGES - 1:
            # A better stage counts more as it nears. A worse one need not be waited for.
            return density + part * max(self.density[stage + 1] - density, 0)
        return density

    def chance_after(self, age: float) -> float:
        return chance(self.hazard[stage_of(age) :])

    def is_due(self, stage: int) -> bool:
        """Whether reuse is both likely now and far likelier than it was: a rhythm, not chance."""
        return (
            self.density[stage] > 2 * self.density[0]
            and chance(self.hazard[stage : stage + 2]) > 0.5
        )

    def is_proven(self, stage: int) -> bool:
        """Whether each of its traits has had enough returns at about this age."""
        tables: Sequence[Curve | Factor] = self.factors or (self._pooled,)
        return all(sum(table.reused[stage : stage + 2]) >= _RHYTHM_EVIDENCE for table in tables)

    def is_near(self, age: float) -> bool:
        """Whether returns begin by a little after this age. Reading sooner only takes up RAM."""
        return self.hazard[stage_of(age * _LEAD)] > _FIRST_RETURNS


def hazards_with(pooled: Curve, factors: Iterable[Factor]) -> list[float]:
    hazards: Iterable[float] = pooled.hazard
    for factor in factors:
        hazards = map(mul, hazards, factor.ratio)
    return [hazard if hazard < 1 else 1.0 for hazard in hazards]


def _best_densities(hazards: Sequence[float]) -> list[float]:
    """Hits per second of keeping a chunk from each stage until the best age to give up on it.

    Going from old to young, a stage joins the spans after it for as long as they pay better.
    """
    densities = []
    spans: list[tuple[float, float]] = []  # hits and seconds, for a chunk that enters the span
    for hits, width in zip(reversed(hazards), reversed(STAGE_WIDTHS), strict=True):
        seconds = width * (1 - hits / 2)
        while spans and spans[-1][0] * seconds > hits * spans[-1][1]:
            later_hits, later_seconds = spans.pop()
            seconds += (1 - hits) * later_seconds
            hits += (1 - hits) * later_hits
        spans.append((hits, seconds))
        densities.append(hits / seconds)
    return densities[::-1]
