"""How fast this engine computes, and how long it sits idle for KV."""

import time
from collections import deque

_PREFILL_TOKENS = 128  # a smaller step measures overhead, not speed
_KEPT = 0.8
_MOST_DELAYED = 4
_NEGLIGIBLE_SECONDS = 0.02  # about a step, and below what the estimates can tell apart
_UNMEASURED_PATIENCE_SECONDS = 60.0


class Pace:
    def __init__(self) -> None:
        self.stalled = 0.0  # seconds not yet reported
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)  # scheduled and not yet done
        self._last_done = 0.0
        self._idle_since: float | None = None
        self._tokens = 0.0
        self._seconds = 0.0

    def step_scheduled(self, tokens: int, waiting_for_kv: bool) -> None:
        now = time.monotonic()
        if self._idle_since is not None:
            self.stalled += now - self._idle_since
        self._steps.append((now, tokens))
        idle = waiting_for_kv and not any(tokens for _, tokens in self._steps)
        self._idle_since = now if idle else None

    def step_done(self) -> None:
        now = time.monotonic()
        scheduled, tokens = self._steps.popleft() if self._steps else (now, 0)
        if tokens >= _PREFILL_TOKENS:
            self._tokens = self._tokens * _KEPT + tokens
            self._seconds = self._seconds * _KEPT + now - max(scheduled, self._last_done)
        self._last_done = now

    def worth_waiting(self, seconds: float, tokens: int, others: int) -> bool:
        """Recomputing delays the others in the batch too, and waiting delays nobody else."""
        if not self._tokens or seconds < _NEGLIGIBLE_SECONDS:
            return True
        return seconds <= self._time_to_compute(tokens) * min(1 + others, _MOST_DELAYED)

    def patience(self, tokens: int) -> float:
        """How long a load's reads may take before it is given up."""
        if not self._tokens:
            return _UNMEASURED_PATIENCE_SECONDS
        return 1 + _MOST_DELAYED * self._time_to_compute(tokens)

    def _time_to_compute(self, tokens: int) -> float:
        return tokens * self._seconds / self._tokens
