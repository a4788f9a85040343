"""A miniature of a tier, which tells what a ranking or a size would miss."""

from __future__ import annotations

from collections.abc import Sequence

from kvtier.core.eviction.base import Ranked, Ranking, Visit


class _Node(Ranked, eq=False, gc=False):
    size: int
    parent: _Node | None
    children: int = 0


class Shadow:
    """Caches a sample of the keys in at most `slots` entries, each standing for many chunks.

    The sampled keys of a chain are a chain too, so tails go first here as in a real tier.
    """

    def __init__(self, ranking: Ranking[_Node], capacity: int, slots: int) -> None:
        self._ranking = ranking
        self._capacity = capacity
        self._slot_bytes = -(-capacity // slots)
        self._chunks: dict[bytes, _Node] = {}
        self._used = 0

    def entry_bytes(self, chunk_bytes: int) -> int:
        """The bytes of a full-size tier that one sampled key stands for."""
        return max(chunk_bytes, self._slot_bytes)

    def sample(self, keys: Sequence[bytes], chunk_bytes: int) -> Sequence[bytes]:
        """The keys to `serve`. A larger shadow's sample is a part of a smaller one's."""
        if chunk_bytes >= self._slot_bytes:
            return keys
        bound = ((chunk_bytes << 64) // self._slot_bytes).to_bytes(8, "big")
        return [key for key in keys if key < bound]

    def serve(self, sample: Sequence[bytes], chunk_bytes: int, visit: Visit) -> Sequence[bytes]:
        """Cache a request's sampled keys. Gives those that it missed."""
        size = self.entry_bytes(chunk_bytes)
        tail, hits = None, 0
        for chunk in map(self._chunks.get, sample):
            if chunk is None or chunk.parent is not tail:
                break
            chunk.visit, tail = visit, chunk
            hits += 1
        if missing := sample[hits : self._capacity // size]:
            self._make_room(len(missing) * size, visit)
            self._extend(tail, missing, size, visit)
        return sample[hits:]

    def _make_room(self, size: int, visit: Visit) -> None:
        while self._used + size > self._capacity:
            tail = self._ranking.worst(visit.time, lambda chunk: chunk.visit is not visit)
            if tail is None:
                return
            self._trim(tail, self._capacity - size)

    def _trim(self, tail: _Node, target: int) -> None:
        """Evict a tail, then the ancestors that rank the same, until `target` bytes are left."""
        self._ranking.discard(tail)
        while True:
            del self._chunks[tail.prefix_hash]
            self._used -= tail.size
            parent = tail.parent
            if parent is None:
                return
            parent.children -= 1
            if parent.children:
                return
            if self._used <= target or parent.visit is not tail.visit:
                self._ranking.add(parent)
                return
            tail = parent

    def _extend(self, tail: _Node | None, keys: Sequence[bytes], size: int, visit: Visit) -> None:
        if tail is not None and not tail.children:
            self._ranking.discard(tail)
        for key in keys:
            if key in self._chunks:  # under another prefix: it is no prefix hash
                break
            if tail is not None:
                tail.children += 1
            tail = self._chunks[key] = _Node(key, visit, size, tail)
            self._used += size
        if tail is not None and not tail.children:
            self._ranking.add(tail)
