"""How much of a prefix can be had, and from where."""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import groupby, islice
from operator import or_

from kvtier.core.index.entry import Entry
from kvtier.core.requests.shape import Shape
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import ABSENT, DISK, RAM, REMOTE, Lookup

# Tables for `bytes.translate`, which turn each level that is slower than `worst` into a 1.
_BEYOND = {worst: bytes(level > worst for level in range(256)) for worst in (RAM, DISK, REMOTE)}
_MOST_SPLITS = 16


@dataclass
class Steps:
    """Chunks in the order that they are wanted: these masks of these entries."""

    entries: list[Entry]
    masks: list[int]

    @cached_property
    def cold(self) -> dict[Entry, int]:
        """Those that were not in RAM when this was first asked."""
        cold: dict[Entry, int] = {}
        for entry, mask in zip(self.entries, self.masks, strict=True):
            lacking = mask & ~entry.ram
            if lacking:
                cold[entry] = cold[entry] | lacking if entry in cold else lacking
        return cold


class PrefixMatch:
    """A snapshot of where each position of a lookup is. Lengths are in positions."""

    def __init__(
        self, lookup: Lookup, positions: list[Entry], shape: Shape, storage: Storage, now: float
    ) -> None:
        self.shape = shape
        self.positions = positions
        self._lookup = lookup
        self.limit = len(positions)
        if self.tokens(self.limit) > lookup.limit:
            self.limit = min(self.limit, lookup.limit // shape.geometry.chunk_tokens)
        self.start = min(lookup.start, self.limit)
        self.windows = shape.existing_windows(positions) if shape.windows else []
        self._full = storage.levels(positions, shape.full, now)
        self._windowed = {
            group: storage.levels(self.windows, shards, now)
            for group, shards in shape.windows.items()
        }
        self.hit = self.longest(REMOTE)

    def tokens(self, positions: int) -> int:
        if positions == len(self.positions) and self._lookup.tail_end:
            return self._lookup.tail_end
        return positions * self.shape.geometry.chunk_tokens

    def longest(self, worst: int) -> int:
        """The longest hit that needs no tier slower than `worst`."""
        hit = min(self._run(self.start, worst), self.limit)
        while hit > self.start and self._window_level(hit) > worst:
            hit -= 1
        return hit

    def ends(self) -> list[int]:
        """All hits up to the longest that have their windows."""
        hits = range(self.start + 1, self.hit + 1)
        return [hit for hit in hits if self._window_level(hit) <= REMOTE]

    @cached_property
    def shared(self) -> int:
        """How far others are known to have come along this prefix."""
        run = self._run(self.start, REMOTE) if self.shape.full.shards else 0
        for at in reversed(range(run, len(self.positions))):
            if self.positions[at].branches:
                return at + 1
        return run

    def parts_from_another(self) -> bool:
        """Whether the node has another way to go on where the hit ends."""
        if not 0 < self.hit < len(self.positions):
            return False
        last, ours = self.positions[self.hit - 1], self.positions[self.hit]
        others = (last.child, *islice(last.branches or (), _MOST_SPLITS))
        return any(each and each is not ours and (each.ram or each.disk) for each in others)

    def passed_windows(self) -> list[Entry]:
        """The leaves before those of the hit, except where prefixes part."""
        first_window = self.shape.geometry.first_window
        passed, needed_from = [], first_window(self.hit)
        for at in reversed(range(self.hit)):
            if self.positions[at].branches:
                needed_from = first_window(at + 1)
            leaf = self.windows[at]
            if leaf is not None and at < needed_from:
                passed.append(leaf)
        return passed

    def splits(self) -> list[int]:
        """The hits among which the best to load is: the whole, and those before a slower tier."""
        ends, at, previous = [], self.start, REMOTE
        for level, run in groupby(self._full[self.start : self.hit]):
            if level > previous and self._window_level(at) <= REMOTE:
                ends.append(at)
            at, previous = at + len(list(run)), level
        return sorted({*ends[:_MOST_SPLITS], self.longest(DISK), self.hit})

    def bytes_from(self, level: int, hit: int) -> int:
        """What loading this hit would read from that tier."""
        size = self._full.count(level, self.start, hit) * self.shape.full.size
        for group, levels in self._windowed.items():
            first = max(self.start, self.shape.geometry.first_chunk(group, self.tokens(hit)))
            size += levels.count(level, first, hit) * self.shape.windows[group].size
        return size

    def stored(self, worst: int) -> int:
        return self._run(0, worst)

    @property
    def floor(self) -> int:
        return self._full.rfind(ABSENT, 0, self.start) + 1

    @property
    def tiers(self) -> bytes:
        if self.shape.full.shards:
            return self._full[: self.hit]
        return bytes([self._window_level(self.hit)]) * self.hit

    @cached_property
    def needed(self) -> Steps:
        """The chunks that loading the hit would copy."""
        full = self.shape.full
        entries = self.positions[self.start : self.hit] if full.shards else []
        masks = [full[entry.table] for entry in entries]
        for position, sets in self.shape.needed_windows(self.tokens(self.hit)).items():
            leaf = self.windows[position] if self.start <= position < self.hit else None
            if leaf is not None:
                entries.append(leaf)
                masks.append(reduce(or_, [shards[leaf.table] for shards in sets]))
        return Steps(entries, masks)

    def absent_positions(self) -> list[int]:
        """Those that lack a chunk which a longer hit might need."""
        first = self._run(self.start, REMOTE)
        for group in self._windowed:
            first = min(first, self.shape.geometry.first_chunk(group, self.tokens(self.hit + 1)))
        levels = [self._full, *self._windowed.values()]
        return [at for at in range(first, self.limit) if any(each[at] == ABSENT for each in levels)]

    def _run(self, start: int, worst: int) -> int:
        gap = self._full.translate(_BEYOND[worst]).find(1, start)
        return len(self.positions) if gap < 0 else gap

    def _window_level(self, hit: int) -> int:
        level = RAM
        for group, levels in self._windowed.items():
            first = self.shape.geometry.first_chunk(group, self.tokens(hit))
            level = max(level, max(levels[first:hit], default=RAM))
        return level
