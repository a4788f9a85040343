"""Tells a request that is still running from one whose end will never be heard."""

from kvtier.core.eviction.curve import STAGES

_MEMORY = 1000  # requests that a stage remembers


class Runs:
    def __init__(self) -> None:
        self._entered = [0.0] * STAGES  # requests that came to each stage with no end yet
        self._ended = [0.0] * STAGES  # of those, the ones that have had it since

    def enter(self, stage: int) -> None:
        self._entered[stage] += 1
        if self._entered[stage] > _MEMORY:
            self._entered[stage] /= 2
            self._ended[stage] /= 2

    def end(self, stage: int) -> None:
        self._ended[: stage + 1] = [ended + 1 for ended in self._ended[: stage + 1]]

    def chance(self, stage: int) -> float:
        """That its end is still to come. Where ends are heard, the longest run yet is believed."""
        belief = min(self._ended[0], 2.0)
        return min((self._ended[stage] + belief) / (self._entered[stage] + 1), 1.0)
