"""Passes each hint to whoever acts on it, and counts them."""

from kvtier import protocol
from kvtier.core.config import Quotas
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.hints.retention import Retentions
from kvtier.core.requests.hints.warming import Warming
from kvtier.core.requests.lookups import Lookups
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage


class Hints:
    def __init__(
        self, storage: Storage, lookups: Lookups, planner: Planner, stats: Stats, quotas: Quotas
    ) -> None:
        self.retentions = Retentions(storage, stats, quotas)
        self.warming = Warming(self.retentions, lookups, planner, stats)
        self._tenants = storage.index.tenants
        self._stats = stats

    def take(self, engine: Engine, hint: protocol.Hint, now: float) -> None:
        tenant = self._tenants.get(hint.tenant)
        match hint:
            case protocol.Retain():
                self.retentions.retain(engine, tenant, hint, now)
            case protocol.Release():
                is_known = self.retentions.release(tenant, hint.name)
                self._stats.hints["released" if is_known else "unknown"] += 1
            case protocol.Warm():
                is_known = self.warming.warm(engine, tenant, hint.name, now + hint.delay)
                self._stats.hints["warmed" if is_known else "unknown"] += 1

    def tick(self, now: float) -> None:
        self.retentions.tick(now)
        self.warming.tick(now)
