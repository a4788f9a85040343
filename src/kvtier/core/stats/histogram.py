"""Counts durations in buckets, as Prometheus wants them."""

import bisect
import itertools

from kvtier.protocol.status import Histogram

_BOUNDS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
)


class Durations:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._seconds = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._seconds += seconds

    def histogram(self) -> Histogram:
        buckets = dict(zip(map(str, _BOUNDS), itertools.accumulate(self._counts), strict=False))
        return Histogram(sum(self._counts), self._seconds, buckets)
