"""The files of one disk that are to be deleted."""

from collections import Counter

from kvtier.core.tiers.ops import ChunkRef

_BATCH = 64
_RETRY_SECONDS = 2.0


class Deletions:
    def __init__(self) -> None:
        self._queued: list[ChunkRef] = []
        self._keys: Counter[bytes] = Counter()  # queued, or being deleted
        self._retry_at = 0.0
        self.voided: set[bytes] = set()  # of those, the files of writes that a clear overtook

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    def add(self, ref: ChunkRef) -> None:
        self._queued.append(ref)
        self._keys[ref.key] += 1

    def is_due(self, now: float) -> bool:
        return bool(self._queued) and now >= self._retry_at

    def take(self, now: float) -> list[ChunkRef]:
        if not self.is_due(now):
            return []
        batch = self._queued[-_BATCH:]
        del self._queued[-_BATCH:]
        return batch

    def done(self, refs: list[ChunkRef]) -> None:
        for ref in refs:
            self._keys[ref.key] -= 1
            if not self._keys[ref.key]:
                del self._keys[ref.key]
                self.voided.discard(ref.key)

    def retry(self, refs: list[ChunkRef], now: float) -> None:
        if refs:
            self._queued += refs
            self._retry_at = now + _RETRY_SECONDS
