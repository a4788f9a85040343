"""Hands out ranges of the pool, of any size, none of which crosses a segment."""

from collections.abc import Callable

from kvtier.core.chunk import Slot

PAGE_BYTES = 4096
_MOST_MOVED_PER_BYTE = 4
_MOST_MOVED_AS_LAST_RESORT = 32

Move = Callable[[int, int, int], None]


def padded(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


class Allocator:
    """Best fit. With one model every hole fits exactly; with several, `gather` joins holes."""

    def __init__(self, pool_bytes: int, segment_bytes: int) -> None:
        self.largest = min(pool_bytes, segment_bytes)
        self.slots: dict[int, Slot] = {}
        self._segment_bytes = segment_bytes
        self._holes: dict[int, int] = {}  # start -> size
        self._hole_starts: dict[int, int] = {}  # end -> start
        self._by_size: dict[int, dict[int, None]] = {}
        self._last_hole = 0
        self._free_bytes = 0
        for start in range(0, pool_bytes, segment_bytes):
            self._add_hole(start, min(segment_bytes, pool_bytes - start))

    def allocate(self, size: int) -> Slot | None:
        size = padded(size)
        fit = min((hole for hole in self._by_size if hole >= size), default=None)
        if fit is None:
            return None
        start, _ = self._by_size[fit].popitem()
        self._take_hole(start)
        if fit > size:
            self._add_hole(start + size, fit - size)
        slot = self.slots[start] = Slot(start, size)
        return slot

    def free(self, slot: Slot) -> None:
        del self.slots[slot.offset]
        self._join(slot.offset, slot.size)

    def gather(self, size: int, move: Move, last_resort: bool = False) -> bool:
        """Grow a hole to `size` by sliding unpinned slots over it, if that is cheap."""
        size = padded(size)
        if self._free_bytes < size:
            return False
        if last_resort:
            starts, most = list(self._holes), _MOST_MOVED_AS_LAST_RESORT * size
        else:
            # Older holes take turns beside the newest, so that none is stranded for good.
            oldest = next(iter(self._holes))
            self._holes[oldest] = self._holes.pop(oldest)
            starts, most = [self._last_hole, oldest], _MOST_MOVED_PER_BYTE * size
        return any(self._grow(start, size, most, move) for start in starts if start in self._holes)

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
        for slot in sliding:
            hole = self._take_hole(start)
            move(slot.offset, start, slot.size)
            del self.slots[slot.offset]
            slot.offset, self.slots[start] = start, slot
            start += slot.size
            self._join(start, hole)
        return True

    def _join(self, start: int, size: int) -> None:
        end = start + size
        if end in self._holes and end % self._segment_bytes:
            size += self._take_hole(end)
        if start in self._hole_starts and start % self._segment_bytes:
            start = self._hole_starts[start]
            size += self._take_hole(start)
        self._add_hole(start, size)
        self._last_hole = start

    def _add_hole(self, start: int, size: int) -> None:
        self._holes[start] = size
        self._free_bytes += size
        self._hole_starts[start + size] = start
        self._by_size.setdefault(size, {})[start] = None

    def _take_hole(self, start: int) -> int:
        size = self._holes.pop(start)
        self._free_bytes -= size
        del self._hole_starts[start + size]
        self._by_size[size].pop(start, None)
        if not self._by_size[size]:
            del self._by_size[size]
        return size
