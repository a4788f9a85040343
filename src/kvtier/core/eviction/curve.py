"""When chunks come back: the chance of reuse by age, and how a trait of a request changes it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import mul, sub

# Ages fall into stages, three to each doubling, from 3 ms to a day and a half.
STAGES = 77
STAGE_ENDS = [0.003125 * 2 ** (stage / 3) for stage in range(STAGES)]
_STAGE_STARTS = [0.0, *STAGE_ENDS[:-1]]
STAGE_WIDTHS = list(map(sub, STAGE_ENDS, _STAGE_STARTS))
_STAGE_EDGES = STAGE_ENDS[:-1]  # the last stage also takes every greater age

# A stage remembers this many visits or this many returns. Older evidence fades.
_MOST_VISITS = 3000
_MOST_RETURNS = 250
# The same chance in every stage makes older chunks worth less, so a cold policy acts as LRU.
_COLD_HAZARD = 0.01
_NEARBY = 2  # stages on each side
# The returns that it takes to outweigh a guess: for a trait, for its like ages, and for one age.
_OVERALL_PRIOR = 12
_NEARBY_PRIOR = 8
_STAGE_PRIOR = 32


def stage_of(age: float) -> int:
    return bisect_right(_STAGE_EDGES, age)


def stage_and_part(age: float) -> tuple[int, float]:
    """Also how much of the stage has passed."""
    stage = bisect_right(_STAGE_EDGES, age)
    return stage, (age - _STAGE_STARTS[stage]) / STAGE_WIDTHS[stage]


def chance(hazards: Sequence[float]) -> float:
    """Of a return in any of these stages."""
    return 1 - math.prod([1 - hazard for hazard in hazards])


class _Table:
    def __init__(self) -> None:
        self.reached = [0.0] * STAGES  # visits that came to each stage unused
        self.reused = [0.0] * STAGES  # of those, the ones used in that stage

    def _fade(self) -> None:
        for stage, (reached, reused) in enumerate(zip(self.reached, self.reused, strict=True)):
            if reached > _MOST_VISITS or reused > _MOST_RETURNS:
                excess = max(reached / _MOST_VISITS, reused / _MOST_RETURNS)
                self.reached[stage], self.reused[stage] = reached / excess, reused / excess


class Curve(_Table):
    """A life table of all traffic.

    Half of a visit counts as it enters a stage, and half as it leaves. Returns leave first, so
    without this the oldest stage so far would look certain to return.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hazard = [_COLD_HAZARD] * STAGES

    def pass_on(self, stage: int, share: float) -> None:
        self.reached[stage] += share / 2 if stage else share
        self.reached[stage + 1] += share / 2

    def count_reuse(self, stage: int, share: float) -> None:
        self.reached[stage] += share / 2 if stage else share
        self.reused[stage] += share

    def refit(self) -> None:
        self._fade()
        # The cold guess gives way fast, or the shortest stages would seem to pay well for ever.
        self.hazard = [
            min(1.0, (reused + _COLD_HAZARD / (reached + 1)) / (reached + 1))
            for reused, reached in zip(self.reused, self.reached, strict=True)
        ]


class Factor(_Table):
    """How many times likelier a return is, at each age, for visits with one trait.

    It waits for outcomes, or a new trait would look dead just before its first returns.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ratio = [1.0] * STAGES

    def refit(self, hazard: Sequence[float]) -> None:
        """Evidence from all ages is refined by that from like ages, and then from each."""
        self._fade()
        reused, expected = self.reused, list(map(mul, self.reached, hazard))
        overall = _refined([1.0], [sum(reused)], [sum(expected)], _OVERALL_PRIOR)
        nearby = _refined(overall * STAGES, _blur(reused), _blur(expected), _NEARBY_PRIOR)
        self.ratio = _refined(nearby, reused, expected, _STAGE_PRIOR)


def _refined(
    guesses: Sequence[float], reused: Sequence[float], expected: Sequence[float], prior: float
) -> list[float]:
    """Ratios of returns seen to returns expected. A guess weighs as much as `prior` returns."""
    return [
        guess * (seen + prior) / (guess * due + prior)
        for guess, seen, due in zip(guesses, reused, expected, strict=True)
    ]


def _blur(values: Sequence[float]) -> list[float]:
    """Each value plus its neighbours, which count less the further they are."""
    span, margin = 2 * _NEARBY + 1, [0.0] * _NEARBY
    for _ in range(2):
        totals = list(accumulate([0.0, *margin, *values, *margin]))
        values = list(map(sub, totals[span:], totals))
    return [value / span for value in values]
