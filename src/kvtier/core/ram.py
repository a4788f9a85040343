"""The RAM tier: who holds which slot, and who makes room."""

from collections.abc import Callable

from kvtier.core.allocator import Allocator
from kvtier.core.chunk import Chunk, Slot, Visit
from kvtier.core.index import Index
from kvtier.core.io import Outside
from kvtier.core.ledger import Ledger, Reason

# A chunk on its way to disk stays in RAM, unless the disk has fallen this far behind.
WRITE_LAG_SECONDS = 2.0


class Ram:
    def __init__(self, index: Index, segment_bytes: int, ledger: Ledger, outside: Outside) -> None:
        self.allocator = Allocator(index.ram.capacity, segment_bytes)
        self.pins = 0
        self.filling: set[Chunk] = set()  # being read or stored into a slot
        # Chunks that wait for a lower tier, oldest first, with the time they joined.
        self.for_disk: dict[Chunk, float] = {}
        self.for_remote: dict[Chunk, float] = {}
        self._index = index
        self._ledger = ledger
        self._outside = outside

    def allocate(self, size: int, now: float, spare: Visit | None = None) -> Slot | None:
        """A pinned slot, or None for now. The only copies of `spare`'s chunks are not evicted."""
        if size > self.allocator.largest:
            return None
        while (slot := self.allocator.allocate(size)) is None:
            if self.allocator.gather(size, self._outside.move):
                continue
            victim = self._victim(now, spare)
            if victim is None:
                if self.allocator.gather(size, self._outside.move, last_resort=True):
                    continue
                return None
            self._index.losses += bool(victim.claims and victim.disk is None)
            self._ledger.evictions["ram"] += 1
            self.drop(victim, Reason.EVICTED)
        self.pin(slot)
        return slot

    def pin(self, slot: Slot) -> None:
        slot.pins += 1
        self.pins += 1

    def unpin(self, slot: Slot) -> None:
        slot.pins -= 1
        self.pins -= 1
        if not slot.pins and not slot.owned:
            self.allocator.free(slot)

    def install(self, chunk: Chunk, slot: Slot) -> None:
        chunk.slot, slot.owned = slot, True
        self._index.ram.add(chunk)

    def drop(self, chunk: Chunk, reason: Reason) -> None:
        slot, chunk.slot = chunk.slot, None
        if slot is None:
            return
        slot.owned = False
        if not slot.pins:
            self.allocator.free(slot)
        self.for_disk.pop(chunk, None)
        self.for_remote.pop(chunk, None)
        self._index.ram.remove(chunk)
        if chunk.disk is None:
            self._ledger.note_gone(chunk.key, reason)
            self._index.prune(chunk)

    def write_lag(self, now: float) -> float:
        return now - next(iter(self.for_disk.values()), now)

    def _victim(self, now: float, spare: Visit | None) -> Chunk | None:
        unwritten = self.for_disk if self.write_lag(now) < WRITE_LAG_SECONDS else {}

        def idle(chunk: Chunk) -> bool:
            return not (
                chunk.staged
                or (chunk.slot and chunk.slot.pins)
                or chunk in unwritten
                or (chunk.visit is spare and chunk.disk is None)
            )

        def unclaimed(chunk: Chunk) -> bool:
            return not chunk.claims and idle(chunk)

        def safe_on_disk(chunk: Chunk) -> bool:
            return chunk.disk is not None and idle(chunk)

        tier = self._index.ram
        # A prefix goes before its tail only if that loses nothing, or nothing else is left.
        searches: tuple[Callable[[], Chunk | None], ...] = (
            lambda: tier.worst_tail(now, unclaimed),
            lambda: tier.worst_tail(now, safe_on_disk),
            lambda: tier.behind_busy_tail(safe_on_disk),
            lambda: tier.worst_tail(now, idle),
            lambda: None if spare else tier.behind_busy_tail(idle),
        )
        return next(filter(None, (search() for search in searches)), None)
