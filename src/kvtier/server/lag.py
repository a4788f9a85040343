"""Times each step of the event loop. Whatever arrives during a step has to wait for its end."""

import selectors
import time

from kvtier.core.stats.histogram import Durations
from kvtier.protocol.status import LoopStatus

_BOUNDS = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0)


class TimedSelector(selectors.EpollSelector):
    """The loop asks its selector once between any two steps."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._steps = Durations(_BOUNDS)
        self._longest_seconds = 0.0
        self._began = time.monotonic()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        seconds = time.monotonic() - self._began
        self._steps.add(seconds)
        self._longest_seconds = max(self._longest_seconds, seconds)
        try:
            return super().select(timeout)
        finally:
            self._began = time.monotonic()

    def status(self) -> LoopStatus:
        steps = self._steps.histogram()
        return LoopStatus(steps.count, steps.seconds, self._longest_seconds, steps.buckets)
