"""Running totals of the bytes that still have to be read, with each chunk counted once."""

from operator import attrgetter

from msgspec import Struct

from kvtier.core.index.entry import Entry
from kvtier.core.index.listener import IndexListener
from kvtier.core.requests.order import Order, OrderedSet
from kvtier.core.requests.prefetch.plan import PrefetchPlan
from kvtier.protocol import RAM

_unread = attrgetter("unread")


class Unread(Struct, gc=False):
    """An entry's chunks that plans want and RAM lacks."""

    payer: PrefetchPlan | None  # the first that wanted any; None once that one has gone
    mask: int
    plans: int = 1


class Backlog(IndexListener):
    def __init__(self) -> None:
        self.bytes = 0
        self.entries: dict[Entry, Unread] = {}
        self.payers: OrderedSet[PrefetchPlan] = OrderedSet()
        self.unowned = 0  # mostly a ticket's that its load has taken over, so they count as first

    def add(self, plan: PrefetchPlan) -> None:
        own = 0
        for entry, mask in plan.cold.items():
            unread = self.entries.get(entry)
            if unread is None:
                self.entries[entry] = Unread(plan, mask)
                own += entry.table.sizes[mask]
                continue
            unread.plans += 1
            if mask & ~unread.mask:
                self._count(unread.payer, entry.table.sizes[mask & ~unread.mask])
                unread.mask |= mask
        self._count(plan, own)

    def remove(self, plan: PrefetchPlan) -> None:
        for entry in plan.cold:
            unread = self.entries[entry]
            unread.plans -= 1
            if not unread.plans:
                del self.entries[entry]
                if unread.payer is not plan:
                    self._count(unread.payer, -entry.table.sizes[unread.mask])
            elif unread.payer is plan:
                unread.payer = None
                self._count(None, entry.table.sizes[unread.mask])
        self._count(plan, -plan.unread)

    def added(self, entry: Entry, mask: int, level: int) -> None:
        if level == RAM and entry in self.entries:
            unread = self.entries[entry]
            self._count(unread.payer, -entry.table.sizes[unread.mask & mask])
            unread.mask &= ~mask

    def bytes_ahead(self, order: Order, cold: dict[Entry, int]) -> int:
        """What is read before a plan at this place in the queue, other than its own chunks."""
        total = self._bytes_before(order)
        for entry, mask in cold.items():
            unread = self.entries.get(entry)
            if unread is not None and (unread.payer is None or unread.payer.order < order):
                total -= entry.table.sizes[mask & unread.mask]
        return total

    def _bytes_before(self, order: Order) -> int:
        """It adds up from the nearer end: new requests are last, and those being read first."""
        payers, at = self.payers.items, self.payers.count_before(order)
        if at < len(payers) - at:
            return self.unowned + int(sum(map(_unread, payers[:at])))
        return self.bytes - int(sum(map(_unread, payers[at:])))

    def _count(self, payer: PrefetchPlan | None, size: int) -> None:
        self.bytes += size
        if payer is None:
            self.unowned += size
        elif size:
            payer.unread += size
            if payer.unread in (0, size):
                self.payers.set(payer, bool(payer.unread))
