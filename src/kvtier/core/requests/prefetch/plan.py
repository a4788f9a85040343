"""What one ticket, load or promotion wants in RAM."""

from __future__ import annotations

from kvtier.core.index.entry import Account, Entry
from kvtier.core.index.holds import reservation
from kvtier.core.requests.match import Steps
from kvtier.core.requests.order import Order, OrderedSet, Urgency


class EngineShare:
    """One engine's part of the budget, and its plans."""

    def __init__(self, engine: str | None) -> None:
        self.engine = engine  # None for promotions
        self.account = Account()
        self.plans = 0
        self.lacking: OrderedSet[PrefetchPlan] = OrderedSet()  # not reserved to their end
        self.revocable: OrderedSet[PrefetchPlan] = OrderedSet()  # have more than they must


class PrefetchPlan:
    """Its owner keeps the entries indexed. The steps that `hold` covers are reserved in RAM."""

    def __init__(self, owner: object, share: EngineShare, order: Order, steps: Steps) -> None:
        self.owner = owner
        self.share = share
        self.order = order
        self.entries, self.masks = steps.entries, steps.masks
        self.hold = reservation(self, self.entries, self.masks, share.account)
        self.cursor = 0  # the steps before it are in RAM or on their way
        self.cold = steps.cold  # those that were not in RAM when it was made
        self.unread = 0  # bytes of those that are still not there, and that it is charged for
        self.fetched: dict[Entry, int] = {}  # read for it
        self.waits_in: OrderedSet[PrefetchPlan] | None = None  # for its next read

    @property
    def least_stop(self) -> int:
        """A load always has its next chunk reserved, so that it gets through any pool."""
        if self.order.urgency is Urgency.LOADING:
            return min(self.hold.start + 1, len(self.entries))
        return self.hold.start
