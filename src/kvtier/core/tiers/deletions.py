"""The files of one disk that are to be deleted."""

from collections import Counter, deque

from kvtier.core.tiers.ops import ChunkRef

_BATCH = 64
_RETRY_SECONDS = 2.0


class Deletions:
    def __init__(self) -> None:
        self._queued: deque[ChunkRef] = deque()
        self._failed: deque[ChunkRef] = deque()  # apart, so that they hold no others up
        self._keys: Counter[bytes] = Counter()  # queued, or being deleted
        self.by_tenant: Counter[bytes] = Counter()  # likewise
        self._retry_at = 0.0
        # Of those, what a clear has to wait for: writes that it overtook, and a tenant's old files.
        self.voided: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    def add(self, ref: ChunkRef) -> None:
        self._queued.append(ref)
        self._keys[ref.key] += 1
        self.by_tenant[ref.tenant] += 1

    def is_due(self, now: float) -> bool:
        return bool(self._queued or (self._failed and now >= self._retry_at))

    def take(self, now: float) -> list[ChunkRef]:
        waiting = self._queued
        if not waiting and now >= self._retry_at:
            waiting = self._failed
        return [waiting.popleft() for _ in range(min(len(waiting), _BATCH))]

    def finish(self, refs: list[ChunkRef], undeleted: list[ChunkRef], now: float) -> None:
        for ref in refs:
            if ref in undeleted:
                self._failed.append(ref)
                continue
            self.by_tenant[ref.tenant] -= 1
            if not self.by_tenant[ref.tenant]:
                del self.by_tenant[ref.tenant]
            self._keys[ref.key] -= 1
            if not self._keys[ref.key]:
                del self._keys[ref.key]
                self.voided.discard(ref.key)
        if undeleted and len(undeleted) == len(refs):
            self._retry_at = now + _RETRY_SECONDS
