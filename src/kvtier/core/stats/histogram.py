"""Counts durations in buckets, as Prometheus wants them."""

import bisect
import itertools

from kvtier.protocol.status import Histogram

_BOUNDS = (5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class Durations:
    def __init__(self, bounds: tuple[float, ...] = _BOUNDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, seconds)] += 1
        self._seconds += seconds

    def histogram(self) -> Histogram:
        totals = itertools.accumulate(self._counts)
        buckets = dict(zip(map(str, self._bounds), totals, strict=False))
        return Histogram(sum(self._counts), self._seconds, buckets)
