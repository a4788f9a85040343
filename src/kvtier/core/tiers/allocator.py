"""Hands out ranges of the pool, of any size, none of which crosses a segment."""

from collections.abc import Callable
from itertools import islice

from kvtier.core.index.entry import Slot
from kvtier.core.index.pages import padded

_MOST_MOVED_PER_BYTE = 4
_MOST_MOVED_AS_LAST_RESORT = 32
_HOLES_AS_LAST_RESORT = 32
_MOVED_PER_CALL_BYTES = 8 << 20
_MOVED_PER_CALL_SLOTS = 128

Move = Callable[[int, int, int], None]


class Allocator:
    """Best fit. With one model every hole fits exactly; with several, `gather` joins holes."""

    def __init__(self, pool_bytes: int, segment_bytes: int) -> None:
        self.largest = min(pool_bytes, segment_bytes)
        self.slots: dict[int, Slot] = {}
        self.must_scrub = False  # the holes have KV that is not to be kept
        self._segment_bytes = segment_bytes
        self._holes: dict[int, int] = {}  # start -> size
        self._hole_starts: dict[int, int] = {}  # end -> start
        self._by_size: dict[int, dict[int, None]] = {}
        self._last_hole = 0
        self._resorted_to: int | None = None  # a hole that is half-way through a costly slide
        self.free_bytes = 0
        self._dirty: dict[int, range] = {}  # by a hole's start: where it may still have KV
        for start in range(0, pool_bytes, segment_bytes):
            self._add_hole(start, min(segment_bytes, pool_bytes - start))

    def allocate(self, size: int) -> Slot | None:
        size = padded(size)
        fit = min((hole for hole in self._by_size if hole >= size), default=None)
        if fit is None:
            return None
        start, _ = self._by_size[fit].popitem()
        dirty = self._dirty.get(start)
        self._take_hole(start)
        if fit > size:
            self._add_hole(start + size, fit - size)
            if dirty is not None and dirty.stop > start + size:
                self._dirty[start + size] = range(max(dirty.start, start + size), dirty.stop)
        slot = self.slots[start] = Slot(start, size)
        return slot

    def free(self, slot: Slot) -> None:
        del self.slots[slot.offset]
        self._join(slot.offset, slot.size)
        self.must_scrub |= slot.must_scrub

    def take_dirty(self, most: int) -> range | None:
        """The next free bytes to scrub. The caller zeroes them."""
        if not self._dirty:
            self.must_scrub = False
        if not self.must_scrub:
            return None
        start, dirty = self._dirty.popitem()
        if len(dirty) > most:
            self._dirty[start] = dirty[:-most]
        return dirty[-most:]

    def gather(self, size: int, move: Move, last_resort: bool = False) -> bool:
        """Grow a hole to `size` by sliding unpinned slots over it, if that is cheap.

        A call slides only a few. True if it made headway, and the next call goes on from there.
        """
        size = padded(size)
        if self.free_bytes < size:
            return False
        last_resort = last_resort or self._resorted_to == self._last_hole
        tried, most = 1, _MOST_MOVED_PER_BYTE * size
        if last_resort:
            tried, most = _HOLES_AS_LAST_RESORT, _MOST_MOVED_AS_LAST_RESORT * size
        # Older holes take turns beside the newest, so that none is stranded for good.
        oldest = list(islice(self._holes, tried))
        for start in oldest:
            self._holes[start] = self._holes.pop(start)
        starts = [self._last_hole, *oldest]
        grown = any(self._grow(start, size, most, move) for start in starts if start in self._holes)
        self._resorted_to = self._last_hole if grown and last_resort else None
        return grown

    def _grow(self, start: int, size: int, most_moved: int, move: Move) -> bool:
        gathered, moved, position, sliding = 0, 0, start, []
        while gathered < size:
            if position > start and position % self._segment_bytes == 0:
                return False
            if hole := self._holes.get(position):
                gathered += hole
                position += hole
                continue
            slot = self.slots.get(position)
            if slot is None or slot.pins or moved + slot.size > most_moved:
                return False
            sliding.append(slot)
            moved += slot.size
            position += slot.size
        self._slide(start, sliding[:_MOVED_PER_CALL_SLOTS], move)
        return True

    def _slide(self, start: int, slots: list[Slot], move: Move) -> None:
        stop = start + _MOVED_PER_CALL_BYTES
        for slot in slots:
            if start >= stop:
                return
            hole = self._take_hole(start)
            move(slot.offset, start, slot.size)
            del self.slots[slot.offset]
            slot.offset, self.slots[start] = start, slot
            start += slot.size
            self._join(start, hole)

    def _join(self, start: int, size: int) -> None:
        end = start + size
        before = after = range(start, end)
        if end in self._holes and end % self._segment_bytes:
            after = self._dirty.get(end, after)
            size += self._take_hole(end)
        if start in self._hole_starts and start % self._segment_bytes:
            start = self._hole_starts[start]
            before = self._dirty.get(start, before)
            size += self._take_hole(start)
        self._add_hole(start, size)
        self._dirty[start] = range(before.start, after.stop)
        self._last_hole = start

    def _add_hole(self, start: int, size: int) -> None:
        self._holes[start] = size
        self.free_bytes += size
        self._hole_starts[start + size] = start
        self._by_size.setdefault(size, {})[start] = None

    def _take_hole(self, start: int) -> int:
        size = self._holes.pop(start)
        self.free_bytes -= size
        self._dirty.pop(start, None)
        del self._hole_starts[start + size]
        self._by_size[size].pop(start, None)
        if not self._by_size[size]:
            del self._by_size[size]
        return size
