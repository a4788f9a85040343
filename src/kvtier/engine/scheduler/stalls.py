"""How long an engine computes nothing while a request waits for KV."""

import time

from kvtier.engine.scheduler.prefill_speed import PrefillSpeed


class StallTimer:
    def __init__(self, speed: PrefillSpeed) -> None:
        self.seconds = 0.0  # since they were last taken
        self._speed = speed
        self._idle_since: float | None = None

    def step_scheduled(self, waiting_for_kv: bool) -> None:
        """Call it after `speed` has heard of the step."""
        now = time.monotonic()
        if self._idle_since is not None:
            self.seconds += now - self._idle_since
        idle = waiting_for_kv and not self._speed.computing
        self._idle_since = now if idle else None

    def take(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds
