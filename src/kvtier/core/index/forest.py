"""The entries of RAM or of the disks, as a forest of prefixes."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable

from kvtier.core.eviction.base import Ranking, Visit, any_tail
from kvtier.core.index.entry import Entry


class Forest(ABC):
    """Only the tails that nobody holds are ranked, so a victim costs the same whatever is held."""

    def __init__(self, capacity: int, ranking: Ranking[Entry]) -> None:
        self.capacity = capacity
        self.ranking = ranking
        self.used = 0
        self.padded = 0  # the same in whole pages
        self.chunks = 0
        self._passed: OrderedDict[Entry, Visit] = OrderedDict()  # until their next use

    @abstractmethod
    def mask(self, entry: Entry) -> int: ...

    @abstractmethod
    def _count_child(self, entry: Entry, change: int) -> int:
        """Gives how many of the entry's children this tier then has."""

    def is_tail(self, entry: Entry) -> bool:
        return bool(self.mask(entry)) and not self._count_child(entry, 0)

    def victim(self, now: float, evictable: Callable[[Entry], bool] = any_tail) -> Entry | None:
        while self._passed:
            leaf, visit = next(iter(self._passed.items()))
            if leaf.visit is visit and not leaf.is_held and evictable(leaf):
                return leaf
            del self._passed[leaf]
        return self.ranking.worst(now, evictable)

    def evict_first(self, leaf: Entry) -> None:
        """Windows that their conversation has left behind."""
        if self.mask(leaf):
            self._passed[leaf] = leaf.visit

    def add(self, entry: Entry, mask: int) -> None:
        """Call after the entry's mask has changed, as for `remove`."""
        self.used += entry.table.sizes[mask]
        self.padded += entry.table.padded_sizes[mask]
        self.chunks += mask.bit_count()
        if self.mask(entry) == mask:
            self.rank(entry)
            self.attach(entry)

    def remove(self, entry: Entry, mask: int) -> None:
        self.used -= entry.table.sizes[mask]
        self.padded -= entry.table.padded_sizes[mask]
        self.chunks -= mask.bit_count()
        if self.mask(entry):
            return
        self._passed.pop(entry, None)
        if not (entry.is_held or self._count_child(entry, 0)):
            self.ranking.discard(entry)
        if entry.parent is not None and not self._count_child(entry.parent, -1):
            self.rank(entry.parent)

    def attach(self, entry: Entry) -> None:
        """An entry of this tier counts as its parent's child from now on."""
        parent = entry.parent
        if parent is not None:
            if not parent.is_held:
                self.unrank(parent)
            self._count_child(parent, 1)

    def rank(self, entry: Entry) -> None:
        if not entry.is_held and self.is_tail(entry):
            self.ranking.add(entry)

    def unrank(self, entry: Entry) -> None:
        if self.is_tail(entry):
            self.ranking.discard(entry)


class RamForest(Forest):
    def mask(self, entry: Entry) -> int:
        return entry.ram

    def _count_child(self, entry: Entry, change: int) -> int:
        entry.ram_children += change
        return entry.ram_children


class DiskForest(Forest):
    def mask(self, entry: Entry) -> int:
        return entry.disk

    def _count_child(self, entry: Entry, change: int) -> int:
        entry.disk_children += change
        return entry.disk_children
