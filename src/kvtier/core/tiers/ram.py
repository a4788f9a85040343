"""The RAM tier: slots for chunks that are on their way, and who makes room for them."""

from collections.abc import Callable

from kvtier.core.effects import Effects
from kvtier.core.index.entry import Chunk, Entry, Hold, Slot, SlotState
from kvtier.core.index.holds import Holds
from kvtier.core.index.index import Index
from kvtier.core.index.listener import Reason
from kvtier.core.tiers.allocator import Allocator
from kvtier.core.tiers.devices import Devices

_VICTIMS_PER_CALL = 64
_ZEROED_PER_SLICE = 4 << 20


class Ram:
    def __init__(
        self,
        index: Index,
        holds: Holds,
        allocator: Allocator,
        effects: Effects,
        is_written: Callable[[Entry], bool],
    ) -> None:
        self.allocator = allocator
        self.devices = Devices(index)
        self.evictions = 0
        self.making_room = False  # an allocation was cut short, and will get further next time
        self.fills: dict[Entry, list[Hold]] = {}  # the pins of slots that are being written
        self._index = index
        self._holds = holds
        self._effects = effects
        self._is_written = is_written  # no lower tier waits for it

    def filling(self, entry: Entry, state: SlotState) -> int:
        """The entry's chunks that are being read, or those that are being stored."""
        mask = 0
        for pin in self.fills.get(entry, ()):
            if slot_of(pin).state is state:
                mask |= pin.masks[0]
        return mask

    def begin_fill(
        self,
        owner: object,
        chunk: Chunk,
        state: SlotState,
        now: float,
        store: Hold | None = None,
        is_awaited: bool = True,
    ) -> Hold | None:
        """A pin on a new slot, or None for now. Several may fill one chunk, and the first wins.

        Only a chunk that a request waits for may take its tenant past its share.
        """
        slot = self._allocate(chunk, now, store, is_awaited)
        if slot is None:
            return None
        slot.state = state
        if slot.size > chunk.shard.size:  # a disk gets the padding too, which was another's
            self._effects.zero(slot.offset + chunk.shard.size, slot.size - chunk.shard.size)
        pin = self._holds.pin(owner, chunk, slot)
        self.fills.setdefault(chunk.entry, []).append(pin)
        return pin

    def is_worth_room(self, chunk: Chunk, now: float) -> bool:
        """False if it would take the place of a chunk that the policy rates higher."""
        forest, entry = self._index.ram, chunk.entry
        if self.allocator.free_bytes >= chunk.shard.size or forest.shares.protects(entry.tenant):
            return True
        if self.devices.victim(entry.visit, self._can_leave_to_device) is not None:
            return True
        victim = forest.victim(now, entry.tenant)
        return victim is None or forest.ranking.prefers(entry.visit, victim, now)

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
        if mask:
            for slot in self._index.remove_from_ram(entry, mask, reason):
                slot.state = SlotState.DROPPED
                if not slot.pins:
                    self.allocator.free(slot)
        if not entry.ram:
            self.devices.unmark_duplicate(entry)

    def advance(self, now: float) -> bool:
        """Trim tenants to their quotas, and scrub. True if there is more to do at once."""
        shares, evicted = self._index.ram.shares, 0
        for tenant in list(shares.over_quota):
            while tenant in shares.over_quota and evicted < _VICTIMS_PER_CALL:
                victim = shares.worst_of(tenant, now, self._is_written)
                if victim is None:
                    break
                self._evict(victim)
                evicted += 1
        dirty = self.allocator.take_dirty(_ZEROED_PER_SLICE)
        if dirty is not None:
            self._effects.zero(dirty.start, len(dirty))
        return dirty is not None or evicted == _VICTIMS_PER_CALL

    def _end_fill(self, pin: Hold) -> bool:
        entry, slot = pin.entries[0], slot_of(pin)
        if slot.state is SlotState.DROPPED:
            return False
        slot.state = SlotState.DROPPED
        self.fills[entry].remove(pin)
        if not self.fills[entry]:
            del self.fills[entry]
        return True

    def _allocate(
        self, chunk: Chunk, now: float, store: Hold | None, is_awaited: bool
    ) -> Slot | None:
        allocator, move, size = self.allocator, self._effects.move, chunk.shard.size
        if size > allocator.largest:
            return None
        slot = allocator.allocate(size)
        if slot is not None or self.making_room:
            return slot
        for _ in range(_VICTIMS_PER_CALL):
            if allocator.gather(size, move):
                break
            victim = self._victim(chunk.entry, now, store, is_awaited)
            if victim is None:
                if allocator.gather(size, move, last_resort=True):
                    break
                return None
            self._evict(victim)
            slot = allocator.allocate(size)
            if slot is not None:
                return slot
        self.making_room = True
        return allocator.allocate(size)

    def _victim(
        self, wanted: Entry, now: float, store: Hold | None, is_awaited: bool
    ) -> Entry | None:
        index, asker = self._index, wanted.tenant
        victim = self.devices.victim(wanted.visit, self._can_leave_to_device)
        victim = victim or index.ram.victim(now, asker, may_pass=is_awaited)
        if victim is None and not is_awaited and index.ram.shares.is_past_share(asker):
            return index.last_resort.harmless_victim()
        return victim or index.last_resort.victim(store)

    def _can_leave_to_device(self, entry: Entry) -> bool:
        """A device has no shares, and a flood can evict from it faster than it is written back."""
        shares = self._index.ram.shares
        is_fair = shares.is_past_share(entry.tenant) or not shares.protects(entry.tenant)
        return is_fair and self._is_written(entry)

    def _evict(self, victim: Entry) -> None:
        self.evictions += victim.idle.bit_count()
        self.drop(victim, victim.idle, Reason.EVICTED)
        self._index.prune(victim)


def chunk_of(hold: Hold) -> Chunk:
    """Of a hold on a single chunk."""
    return Chunk(hold.entries[0], hold.masks[0])


def slot_of(pin: Hold) -> Slot:
    assert pin.slot is not None
    return pin.slot
