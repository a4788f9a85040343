"""Bounds the time that an engine's loop spends waiting for the server's answers."""

import time
from collections.abc import Callable

_LONGEST_SECONDS = 0.02
_SHARE_OF_TIME = 0.1


class Pauses:
    """An answer takes well under a millisecond, and a request without one loses a whole step."""

    def __init__(self) -> None:
        self._allowed = _LONGEST_SECONDS
        self._updated = time.monotonic()

    def pause(self, wait: Callable[[float], None], is_over: Callable[[], bool]) -> None:
        """`wait` blocks for at most so many seconds."""
        now = time.monotonic()
        earned = (now - self._updated) * _SHARE_OF_TIME
        deadline = now + min(_LONGEST_SECONDS, self._allowed + earned)
        while now < deadline and not is_over():
            wait(deadline - now)
            now = time.monotonic()
        self._allowed, self._updated = deadline - now, now
