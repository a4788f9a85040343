"""Files whose last read failed or hangs. Nothing says that they are damaged, so they stay."""

import math

from kvtier.core.index.entry import Chunk, Entry

_RETRY_SECONDS = 1.0
_MOST_REMEMBERED = 1024


class Suspects:
    """Each is left alone for a while, and is written anew if its chunk comes to RAM first."""

    def __init__(self) -> None:
        self.avoided: dict[Entry, int] = {}
        self._retry_at: dict[Chunk, float] = {}
        self._suspects: dict[Chunk, None] = {}

    def __bool__(self) -> bool:
        return bool(self._suspects)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._suspects

    def add(self, chunk: Chunk, now: float, hangs: bool) -> None:
        self.avoided[chunk.entry] = self.avoided.get(chunk.entry, 0) | chunk.bit
        self._retry_at[chunk] = math.inf if hangs else now + _RETRY_SECONDS
        self._suspects[chunk] = None
        if len(self._suspects) > _MOST_REMEMBERED:
            self.remove(next(iter(self._suspects)))

    def remove(self, chunk: Chunk) -> None:
        self._suspects.pop(chunk, None)
        self._stop_avoiding(chunk)

    def take_due(self, now: float) -> list[Chunk]:
        """Those that may be tried again from now on."""
        due = [chunk for chunk, retry_at in self._retry_at.items() if retry_at <= now]
        for chunk in due:
            self._stop_avoiding(chunk)
        return due

    def _stop_avoiding(self, chunk: Chunk) -> None:
        if self._retry_at.pop(chunk, None) is not None:
            self.avoided[chunk.entry] &= ~chunk.bit
            if not self.avoided[chunk.entry]:
                del self.avoided[chunk.entry]
