"""How fast this engine computes a prompt."""

import time
from collections import deque

_PREFILL_TOKENS = 128  # a smaller step measures overhead, not speed
_KEPT = 0.8


class PrefillSpeed:
    def __init__(self) -> None:
        self._steps: deque[tuple[float, int]] = deque(maxlen=64)  # scheduled and not yet done
        self._last_done = 0.0
        self._tokens = 0.0
        self._seconds = 0.0

    @property
    def measured(self) -> bool:
        return self._tokens > 0

    @property
    def computing(self) -> bool:
        return any(tokens for _, tokens in self._steps)

    def seconds_for(self, tokens: int) -> float:
        return tokens * self._seconds / self._tokens

    def step_scheduled(self, tokens: int) -> None:
        self._steps.append((time.monotonic(), tokens))

    def step_done(self) -> None:
        now = time.monotonic()
        scheduled, tokens = self._steps.popleft() if self._steps else (now, 0)
        if tokens >= _PREFILL_TOKENS:
            self._tokens = self._tokens * _KEPT + tokens
            self._seconds = self._seconds * _KEPT + now - max(scheduled, self._last_done)
        self._last_done = now
