"""Keeps work away from something that fails, for longer each time."""

_PAUSE_SECONDS = (0.5, 1.0, 2.0, 4.0)


class Breaker:
    def __init__(self) -> None:
        self.is_open = False  # it has failed, and nothing has shown since that it works
        self._failures = 0  # in a row
        self._retry_at = 0.0

    def may_try(self, now: float) -> bool:
        return now >= self._retry_at

    def fail(self, now: float) -> None:
        self.is_open = True
        if self.may_try(now):  # failures within one pause count once
            self._retry_at = now + _PAUSE_SECONDS[min(self._failures, len(_PAUSE_SECONDS) - 1)]
            self._failures += 1

    def close(self) -> None:
        """A check has passed. The pauses stay long until real work succeeds too."""
        self.is_open = False

    def reset_pause(self) -> None:
        self._failures = 0
