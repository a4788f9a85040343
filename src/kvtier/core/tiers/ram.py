"""The RAM tier: slots for chunks that are on their way, and who makes room for them."""

from kvtier.core.effects import Effects
from kvtier.core.index.entry import Chunk, Entry, Hold, Slot, SlotState
from kvtier.core.index.holds import Holds
from kvtier.core.index.index import Index
from kvtier.core.index.listener import Reason
from kvtier.core.tiers.allocator import Allocator

_VICTIMS_PER_CALL = 64


class Ram:
    def __init__(self, index: Index, holds: Holds, allocator: Allocator, effects: Effects) -> None:
        self.allocator = allocator
        self.evictions = 0
        self.making_room = False  # an allocation was cut short, and will get further next time
        self.fills: dict[Entry, list[Hold]] = {}  # the pins of slots that are being written
        self._index = index
        self._holds = holds
        self._effects = effects

    def filling(self, entry: Entry, state: SlotState) -> int:
        """The entry's chunks that are being read, or those that are being stored."""
        mask = 0
        for pin in self.fills.get(entry, ()):
            if slot_of(pin).state is state:
                mask |= pin.masks[0]
        return mask

    def begin_fill(
        self, owner: object, chunk: Chunk, state: SlotState, now: float, store: Hold | None = None
    ) -> Hold | None:
        """A pin on a new slot, or None for now. Several may fill one chunk, and the first wins."""
        slot = self._allocate(chunk.shard.size, now, store)
        if slot is None:
            return None
        slot.state = state
        pin = self._holds.pin(owner, chunk, slot)
        self.fills.setdefault(chunk.entry, []).append(pin)
        return pin

    def abandon_fill(self, pin: Hold, reason: Reason) -> None:
        """Nobody is to wait for it. Its writer may go on, so the slot stays pinned."""
        if self._end_fill(pin):
            self._index.tell_delayed(pin.entries[0], pin.masks[0], reason)

    def finish_fill(self, pin: Hold) -> None:
        """The slot has the chunk's bytes. The caller still has to release the pin."""
        self._end_fill(pin)
        chunk, slot = chunk_of(pin), slot_of(pin)
        self._index.catch_up(chunk.entry)
        if not chunk.in_ram:
            slot.state = SlotState.READY
            self._index.add_to_ram(chunk.entry, chunk.bit, slot)

    def pin(self, owner: object, chunk: Chunk) -> Hold:
        return self._holds.pin(owner, chunk, chunk.entry.slot(chunk.bit))

    def drop(self, entry: Entry, mask: int, reason: Reason) -> None:
        for slot in self._index.remove_from_ram(entry, mask, reason) if mask else ():
            slot.state = SlotState.DROPPED
            if not slot.pins:
                self.allocator.free(slot)

    def _end_fill(self, pin: Hold) -> bool:
        entry, slot = pin.entries[0], slot_of(pin)
        if slot.state is SlotState.DROPPED:
            return False
        slot.state = SlotState.DROPPED
        self.fills[entry].remove(pin)
        if not self.fills[entry]:
            del self.fills[entry]
        return True

    def _allocate(self, size: int, now: float, store: Hold | None) -> Slot | None:
        allocator, move = self.allocator, self._effects.move
        if size > allocator.largest:
            return None
        slot = allocator.allocate(size)
        if slot is not None or self.making_room:
            return slot
        for _ in range(_VICTIMS_PER_CALL):
            if allocator.gather(size, move):
                break
            if not self._evict(now, store):
                if allocator.gather(size, move, last_resort=True):
                    break
                return None
            slot = allocator.allocate(size)
            if slot is not None:
                return slot
        self.making_room = True
        return allocator.allocate(size)

    def _evict(self, now: float, store: Hold | None) -> bool:
        index = self._index
        victim = index.ram.victim(now) or index.last_resort.victim(store)
        if victim is None:
            return False
        self.evictions += victim.idle.bit_count()
        self.drop(victim, victim.idle, Reason.EVICTED)
        index.prune(victim)
        return True


def chunk_of(hold: Hold) -> Chunk:
    """Of a hold on a single chunk."""
    return Chunk(hold.entries[0], hold.masks[0])


def slot_of(pin: Hold) -> Slot:
    assert pin.slot is not None
    return pin.slot
