"""The entries of RAM or of the disks, as a forest of prefixes."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable

from kvtier.core.eviction.base import Ranking, Visit, any_tail
from kvtier.core.index.entry import Entry
from kvtier.core.index.pages import PAGE_BYTES
from kvtier.core.index.shares import Shares
from kvtier.core.index.tenants import Tenant


class Forest(ABC):
    """Only the tails that nobody holds are ranked, so a victim costs the same whatever is held."""

    header_bytes: int  # of each chunk
    idle_seconds: float  # after so long without a request, a tenant's room is anyone's

    def __init__(self, capacity: int, ranking: Ranking[Entry]) -> None:
        self.shares = Shares(capacity, ranking, self.idle_seconds)
        self.ranking = ranking
        self.used = 0
        self.chunks = 0
        self._passed: OrderedDict[Entry, Visit] = OrderedDict()  # until their next use

    @property
    def capacity(self) -> int:
        return self.shares.capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        self.shares.capacity = capacity

    @abstractmethod
    def mask(self, entry: Entry) -> int: ...

    @abstractmethod
    def _count_child(self, entry: Entry, change: int) -> int:
        """Gives how many of the entry's children this tier then has."""

    def is_tail(self, entry: Entry) -> bool:
        return bool(self.mask(entry)) and not self._count_child(entry, 0)

    def victim(
        self,
        now: float,
        asker: Tenant,
        evictable: Callable[[Entry], bool] = any_tail,
        may_pass: bool = True,
    ) -> Entry | None:
        while self._passed:
            leaf, visit = next(iter(self._passed.items()))
            if leaf.visit is visit and not leaf.is_held and evictable(leaf):
                return leaf
            del self._passed[leaf]
        return self.shares.victim(now, asker, evictable, may_pass)

    def evict_first(self, leaf: Entry) -> None:
        """Windows that their conversation has left behind."""
        if self.mask(leaf):
            self._passed[leaf] = leaf.visit

    def add(self, entry: Entry, mask: int) -> None:
        """Call after the entry's mask has changed, as for `remove`."""
        self.used += entry.table.sizes[mask]
        self.chunks += mask.bit_count()
        self.shares.charge(entry.tenant, self.cost(entry, mask))
        if self.mask(entry) == mask:
            self.rank(entry)
            self.attach(entry)

    def remove(self, entry: Entry, mask: int) -> None:
        self.used -= entry.table.sizes[mask]
        self.chunks -= mask.bit_count()
        if not self.mask(entry):
            self._passed.pop(entry, None)
            if not (entry.is_held or self._count_child(entry, 0)):
                self._discard(entry)
            if entry.parent is not None and not self._count_child(entry.parent, -1):
                self.rank(entry.parent)
        self.shares.charge(entry.tenant, -self.cost(entry, mask))

    def cost(self, entry: Entry, mask: int) -> int:
        return entry.table.padded_sizes[mask] + self.header_bytes * mask.bit_count()

    def hand_over(self, entry: Entry, tenant: Tenant) -> None:
        """Call before the entry's tenant changes."""
        if not self.mask(entry):
            return
        shares, cost = self.shares, self.cost(entry, self.mask(entry))
        shares.charge(tenant, cost)
        if self.is_tail(entry) and not entry.is_held:
            shares.usages[entry.tenant].ranking.discard(entry)
            shares.usages[tenant].ranking.add(entry)
        shares.charge(entry.tenant, -cost)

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
            self.shares.usages[entry.tenant].ranking.add(entry)

    def unrank(self, entry: Entry) -> None:
        if self.is_tail(entry):
            self._discard(entry)

    def _discard(self, entry: Entry) -> None:
        self.ranking.discard(entry)
        self.shares.usages[entry.tenant].ranking.discard(entry)


class RamForest(Forest):
    header_bytes = 0
    idle_seconds = 3600.0

    def mask(self, entry: Entry) -> int:
        return entry.ram

    def _count_child(self, entry: Entry, change: int) -> int:
        entry.ram_children += change
        return entry.ram_children


class DiskForest(Forest):
    header_bytes = PAGE_BYTES
    idle_seconds = 86_400.0

    def mask(self, entry: Entry) -> int:
        return entry.disk

    def _count_child(self, entry: Entry, change: int) -> int:
        entry.disk_children += change
        return entry.disk_children
