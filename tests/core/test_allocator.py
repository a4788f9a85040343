from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.index.pages import PAGE_BYTES
from kvtier.core.tiers.allocator import Allocator

PAGES, SEGMENT = 20, 8
steps = st.tuples(st.sampled_from(["take", "take", "take", "free", "pin"]), st.integers(0, 99))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(steps, min_size=30, max_size=80))
def test_slots_keep_their_bytes_and_their_segment_and_all_room_comes_back(steps):
    allocator = Allocator(PAGES * PAGE_BYTES, SEGMENT * PAGE_BYTES)
    pool, slots, pinned = [None] * PAGES, [], {}

    def pages(offset, size):
        return slice(offset // PAGE_BYTES, (offset + size) // PAGE_BYTES)

    def move(source, target, size):
        pool[pages(target, size)] = pool[pages(source, size)]

    for action, number in steps:
        if action == "take":
            size = 1 + number % 4 * PAGE_BYTES
            slot = allocator.allocate(size)
            while slot is None and allocator.gather(size, move, last_resort=number > 50):
                slot = allocator.allocate(size)
            if slot:
                slots.append(slot)
                pool[pages(slot.offset, slot.size)] = [slot] * (1 + number % 4)
        elif slots and action == "free":
            pinned.pop(slot := slots.pop(number % len(slots)), None)
            allocator.free(slot)
        elif slots:
            slot = slots[number % len(slots)]
            slot.pins, pinned[slot] = 1, slot.offset
        for slot in slots:
            span = pages(slot.offset, slot.size)
            assert set(pool[span]) == {slot} and pinned.get(slot, slot.offset) == slot.offset
            assert span.start // SEGMENT == (span.stop - 1) // SEGMENT and span.stop <= PAGES
    for slot in slots:
        allocator.free(slot)
    assert all(allocator.allocate(pages * PAGE_BYTES) for pages in (8, 8, 4))
