"""Prefill/decode hand-offs: a lease keeps a prefiller's chunks until its decoder has them."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

from kvtier.core.index.entry import Entry, Hold, SlotState
from kvtier.core.index.listener import Reason
from kvtier.core.requests.match import PrefixMatch
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import MAX_OPEN, Lookup

LEASE_SECONDS = 30.0
_EXPIRED_PER_SLICE = 8


@dataclass
class Lease:
    engine: str
    hold: Hold
    tail: Entry


class Handoffs:
    def __init__(self, storage: Storage) -> None:
        self.leases: dict[str, Lease] = {}
        self._storage = storage
        self._expiries: OrderedDict[str, float] = OrderedDict()  # of those that will not grow
        self._by_engine: Counter[str] = Counter()
        self._by_tail: Counter[Entry] = Counter()

    def begin(self, engine: str, lookup: Lookup, match: PrefixMatch) -> None:
        """Hold the entries now, before their chunks exist, so that none is evicted as it lands."""
        positions, shape = match.positions, match.shape
        if lookup.offers in self.leases or not (lookup.tail_end and positions):
            return
        if self._by_engine[engine] >= MAX_OPEN:
            return
        needed = shape.needed_windows(lookup.tail_end)
        windows = [shape.windows_of(positions[at]) for at in needed if at < len(positions)]
        hold = self._storage.holds.keep(self, positions + windows)
        self.leases[lookup.offers] = Lease(engine, hold, positions[-1])
        self._by_engine[engine] += 1
        self._by_tail[positions[-1]] += 1
        if self._storage.remote:
            for entry in hold.entries:  # a decoder elsewhere depends on them, so make sure
                self._storage.remote.distrust(entry, entry.ram | entry.disk)

    def end_stores(self, name: str, now: float) -> None:
        """The prefiller will store no more."""
        if name in self.leases:
            self._expiries.setdefault(name, now + LEASE_SECONDS)

    def may_grow(self, name: str) -> bool:
        """Whether more of this hand-off may yet arrive."""
        storage, lease = self._storage, self.leases.get(name)
        if lease is None:
            return bool(storage.remote and storage.remote.readable)
        if name not in self._expiries:
            return True
        storing = storage.ram.filling
        return any(storing(entry, SlotState.STORING) & ~entry.ram for entry in lease.hold.entries)

    def end(self, name: str) -> None:
        lease = self.leases.pop(name, None)
        if lease is None:
            return
        self._expiries.pop(name, None)
        _count_down(self._by_engine, lease.engine)
        _count_down(self._by_tail, lease.tail)
        if lease.tail not in self._by_tail:
            for entry in filter(None, (lease.tail.windows, lease.tail)):
                self._storage.ram.drop(entry, entry.ram & ~_planned(entry), Reason.EVICTED)
        self._storage.holds.release(lease.hold)
        self._storage.index.prune(lease.tail.windows)

    def expire(self, now: float) -> bool:
        """True if there may be more to do at once."""
        for _ in range(_EXPIRED_PER_SLICE):
            oldest = next(iter(self._expiries), None)
            if oldest is None or now <= self._expiries[oldest]:
                return False
            self.end(oldest)
        return True


def _planned(entry: Entry) -> int:
    """Its chunks that a prefetch or a load has reserved."""
    mask = 0
    for claim in entry.reserved or ():
        if claim.account is not None:
            mask |= claim.mask
    return mask


def _count_down(counter: Counter[Any], key: object) -> None:
    counter[key] -= 1
    if not counter[key]:
        del counter[key]
