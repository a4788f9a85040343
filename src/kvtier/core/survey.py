"""How much of a prefix can be had, and from where."""

from itertools import chain

from kvtier.core.chunk import Chunk
from kvtier.core.engine import Shape
from kvtier.core.storage import Storage
from kvtier.protocol import ABSENT, DISK, RAM, REMOTE, Lookup

_BEYOND = {worst: bytes(level > worst for level in range(256)) for worst in (RAM, DISK, REMOTE)}


class Survey:
    """A snapshot of where each chunk of a lookup is. Lengths are in chunks."""

    def __init__(self, lookup: Lookup, shape: Shape, storage: Storage, now: float) -> None:
        self.shape = shape
        self._lookup = lookup
        self._count = count = len(lookup.prefix_hashes)
        tokens = shape.geometry.chunk_tokens
        useful = count if self.tokens(count) <= lookup.limit else lookup.limit // tokens
        self.limit = min(useful, count)
        self.start = min(lookup.start, self.limit)
        self.keys = [
            [prefix_hash + strand.part for prefix_hash in lookup.prefix_hashes]
            for strand in shape.strands
        ]
        self.chunks = [storage.index.find(keys) for keys in self.keys]
        self._levels = [storage.levels(chunks, now) for chunks in self.chunks]
        full = self._levels[: len(shape.full)] or [bytes(count)]
        self._full = full[0] if len(full) == 1 else bytes(map(max, *full))
        self._windowed = list(zip(shape.windowed, self._levels[len(shape.full) :], strict=True))
        self.hit = self.longest(REMOTE)

    def tokens(self, chunks: int) -> int:
        if chunks == self._count and self._lookup.tail_end:
            return self._lookup.tail_end
        return chunks * self.shape.geometry.chunk_tokens

    def longest(self, worst: int) -> int:
        """The longest hit that needs no tier slower than `worst`."""
        hit = min(self._run(self.start, worst), self.limit)
        while hit > self.start and self._window_level(hit) > worst:
            hit -= 1
        return hit

    def stored(self, worst: int) -> int:
        return self._run(0, worst)

    @property
    def floor(self) -> int:
        return self._full.rfind(ABSENT, 0, self.start) + 1

    @property
    def tiers(self) -> bytes:
        if self.shape.full:
            return self._full[: self.hit]
        return bytes([self._window_level(self.hit)]) * self.hit

    def needed(self) -> list[Chunk]:
        """The chunks that loading the hit would copy, in order."""
        full = [chunks[self.start : self.hit] for chunks in self.chunks[: len(self.shape.full)]]
        windows = [
            chunks[max(self.start, first) : self.hit]
            for chunks, first in zip(self.chunks[len(full) :], self._firsts(self.hit), strict=True)
        ]
        return list(filter(None, chain(chain.from_iterable(zip(*full, strict=True)), *windows)))

    def present(self) -> list[Chunk]:
        return list(filter(None, chain.from_iterable(zip(*self.chunks, strict=True))))

    def chain(self) -> list[bytes]:
        """The keys that a later hit on all of this prefix would need, parents first."""
        count = self._count - bool(self._lookup.tail_end)
        full = [keys[:count] for keys in self.keys[: len(self.shape.full)]]
        windows = [
            keys[first:count]
            for keys, first in zip(self.keys[len(full) :], self._firsts(count), strict=True)
        ]
        return list(chain(chain.from_iterable(zip(*full, strict=True)), *windows))

    def first_gap(self) -> int:
        """The first link that the hit may be lacking."""
        first = min([self._run(self.start, REMOTE), *self._firsts(self.hit + 1)])
        return min(first, self.limit)

    def _run(self, start: int, worst: int) -> int:
        gap = self._full.translate(_BEYOND[worst]).find(1, start)
        return self._count if gap < 0 else gap

    def _firsts(self, hit: int) -> list[int]:
        geometry, end = self.shape.geometry, self.tokens(hit)
        return [geometry.first_chunk(strand.group, end) for strand in self.shape.windowed]

    def _window_level(self, hit: int) -> int:
        windows = zip(self._windowed, self._firsts(hit), strict=True)
        return max(
            (max(levels[first:hit], default=RAM) for (_, levels), first in windows), default=RAM
        )
