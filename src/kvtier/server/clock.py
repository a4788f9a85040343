"""The server's time, which stands still while the whole process is stopped."""

import time

_LONGEST_GAP_SECONDS = 1.0  # a running server looks at the clock at every tick


class Clock:
    """After SIGSTOP or a paused machine, no read has timed out and no disk seems slow."""

    def __init__(self) -> None:
        self.stopped_seconds = 0.0
        self._last = time.monotonic()

    def now(self) -> float:
        last, self._last = self._last, time.monotonic()
        if self._last - last > _LONGEST_GAP_SECONDS:
            self.stopped_seconds += self._last - last
        return self._last - self.stopped_seconds
