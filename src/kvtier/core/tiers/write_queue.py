"""Chunks in RAM that wait to be written to a lower tier."""

from collections import OrderedDict

from kvtier.core.index.entry import Chunk, Entry, Hold
from kvtier.core.index.holds import Holds
from kvtier.core.index.shards import bits

_EXPIRED_PER_CALL = 128


class WriteQueue:
    """Each is reserved for `reserve_seconds`. If the tier is slower, stores go before writes."""

    def __init__(self, holds: Holds, reserve_seconds: float) -> None:
        self._holds = holds
        self._reserve_seconds = reserve_seconds
        self._since: OrderedDict[Chunk, float] = OrderedDict()
        self._reserved: OrderedDict[Chunk, Hold] = OrderedDict()

    def __len__(self) -> int:
        return len(self._since)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._since

    @property
    def reserves_any(self) -> bool:
        return bool(self._reserved)

    def first(self) -> Chunk:
        return next(iter(self._since))

    def lag(self, now: float) -> float:
        return now - next(iter(self._since.values()), now)

    def add(self, chunk: Chunk, now: float) -> None:
        self._since[chunk] = now
        if self._reserve_seconds:
            self._reserved[chunk] = self._holds.reserve(self, chunk)

    def remove(self, chunk: Chunk) -> None:
        self._since.pop(chunk, None)
        hold = self._reserved.pop(chunk, None)
        if hold is not None:
            self._holds.release(hold)

    def remove_all(self, entry: Entry, mask: int) -> None:
        if self._since:
            for bit in bits(mask):
                self.remove(Chunk(entry, bit))

    def expire(self, now: float) -> bool:
        """True if there may be more to do."""
        for _ in range(_EXPIRED_PER_CALL):
            oldest = next(iter(self._reserved), None)
            if oldest is None or now - self._since[oldest] < self._reserve_seconds:
                return False
            self._holds.release(self._reserved.pop(oldest))
        return True
