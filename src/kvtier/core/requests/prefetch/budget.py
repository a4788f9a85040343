"""Reserves RAM for plans in their order, within a budget that engines share evenly."""

from kvtier.core.index.holds import Holds
from kvtier.core.requests.prefetch.plan import EngineShare, PrefetchPlan

SHARE_OF_POOL = 0.7  # the rest is left for stores
_STEPS_PER_SLICE = 320
_STEPS_PER_REVOCATION = 8  # what one costs in time


class Budget:
    """Each chunk is charged once, however many plans want it. Nobody overtakes within an engine."""

    def __init__(self, holds: Holds, pool_bytes: int) -> None:
        self.shares: dict[str | None, EngineShare] = {}
        self.extended: dict[PrefetchPlan, None] = {}  # since the reader last looked
        self._holds = holds
        self._bytes = pool_bytes * SHARE_OF_POOL
        self._lacking: dict[EngineShare, None] = {}
        self.changed = False
        self._steps_left = 0

    def share_of(self, engine: str | None) -> EngineShare:
        if engine not in self.shares:
            self.shares[engine] = EngineShare(engine)
        return self.shares[engine]

    def add(self, plan: PrefetchPlan) -> None:
        plan.share.plans += 1
        self._reserve_least(plan)

    def pop(self, plan: PrefetchPlan, start: int) -> None:
        """The steps before `start` have been handed to its reader."""
        self._holds.shrink(plan.hold, start, max(start, plan.hold.stop))
        self._reserve_least(plan)

    def remove(self, plan: PrefetchPlan) -> None:
        share = plan.share
        self._holds.release(plan.hold)
        self.extended.pop(plan, None)
        share.lacking.discard(plan)
        share.revocable.discard(plan)
        if not share.lacking:
            self._lacking.pop(share, None)
        share.plans -= 1
        if not share.plans:
            del self.shares[share.engine]
        self.changed = True

    def balance(self) -> bool:
        """True if there is more to do at once."""
        if self.changed:
            self._steps_left = _STEPS_PER_SLICE
            for share in sorted(self._lacking, key=_poorest_first):
                while share.lacking and self._steps_left > 0 and self._extend(share):
                    pass
            self.changed = self._steps_left <= 0
        return self.changed

    def _extend(self, share: EngineShare) -> bool:
        """Get further with the share's first plan that lacks anything. False if it cannot."""
        plan = share.lacking.items[0]
        hold, before = plan.hold, plan.hold.stop
        stop = min(len(plan.entries), before + self._steps_left)
        self._holds.extend(hold, stop, self._bytes - self._holds.charged)
        if hold.stop > before:
            self._steps_left -= hold.stop - before
            if plan.cursor < hold.stop:
                self.extended[plan] = None
            self._update_queues(plan)
            return True
        victim = self._victim(plan, self._holds.next_cost(hold))
        if victim is None:
            return False
        self._steps_left -= _STEPS_PER_REVOCATION
        self._holds.shrink(victim.hold, victim.hold.start, victim.hold.stop - 1)
        victim.cursor = min(victim.cursor, victim.hold.stop)
        self._update_queues(victim)
        return True

    def _victim(self, plan: PrefetchPlan, cost: int) -> PrefetchPlan | None:
        """The plan that gives way: a promotion, a later one of this engine, or a richer one's."""
        share, promotions = plan.share, self.shares.get(None)
        if promotions and promotions.revocable and share is not promotions:
            return promotions.revocable.items[-1]
        if share.revocable and share.revocable.items[-1].order > plan.order:
            return share.revocable.items[-1]
        fair = share.account.charged + 2 * cost
        if share is promotions or self._holds.charged < share.account.charged + fair:
            return None
        others = (other for other in self.shares.values() if other.revocable)
        richest = max(others, key=lambda other: other.account.charged, default=None)
        return richest.revocable.items[-1] if richest and richest.account.charged >= fair else None

    def _reserve_least(self, plan: PrefetchPlan) -> None:
        if plan.hold.stop < plan.least_stop:
            self._holds.extend(plan.hold, plan.least_stop)
            self.extended[plan] = None
        self._update_queues(plan)
        self.changed = True

    def _update_queues(self, plan: PrefetchPlan) -> None:
        share = plan.share
        share.lacking.set(plan, plan.hold.stop < len(plan.entries))
        share.revocable.set(plan, plan.hold.stop > plan.least_stop)
        if share.lacking:
            self._lacking[share] = None
        else:
            self._lacking.pop(share, None)


def _poorest_first(share: EngineShare) -> tuple[bool, int]:
    return share.engine is None, share.account.charged
