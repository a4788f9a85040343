"""Prefixes that callers have named, and asked to be kept for a time."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvtier.core.config import Quotas
from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Hold
from kvtier.core.index.tenants import Tenant
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.shape import Shape
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import Retain

_PART_OF_SHARE = 1 / 2  # and for all tenants together, of the pool
_MOST_POSITIONS = 1 << 19  # remembered in all
_POSITIONS_PER_NAME = 16  # what a name costs in memory
_CHECKED_PER_TICK = 64


@dataclass(eq=False)
class Retention:
    engine: Engine
    prefix_hashes: list[bytes]
    until: float
    hold: Hold | None = None
    size: int = 0  # of what that keeps


@dataclass
class _TenantRetentions:
    named: OrderedDict[str, Retention] = field(default_factory=OrderedDict)  # oldest first
    held: OrderedDict[Retention, None] = field(default_factory=OrderedDict)
    size: int = 0


class Retentions:
    """Past a budget the oldest are no longer kept, but their names still serve to warm them."""

    def __init__(self, storage: Storage, stats: Stats, quotas: Quotas) -> None:
        self.accounts: dict[Tenant, _TenantRetentions] = {}
        self.quotas = quotas
        self.size = 0  # of all that is held
        self._storage = storage
        self._stats = stats
        self._positions = 0
        self._all: OrderedDict[tuple[Tenant, str], Retention] = OrderedDict()
        self._held: OrderedDict[Retention, _TenantRetentions] = OrderedDict()  # oldest first

    def get(self, tenant: Tenant, name: str) -> Retention | None:
        return self._all.get((tenant, name))

    def retain(self, engine: Engine, tenant: Tenant, hint: Retain, now: float) -> None:
        """A name that is in use stands for the new prefix from now on, and for no shorter."""
        if engine.shape is None or tenant.erasures:
            self._stats.hints["cut_short"] += 1
            return
        earlier = self.get(tenant, hint.name)
        until = max(now + hint.seconds, earlier.until if earlier else now)
        self.release(tenant, hint.name)
        retention = Retention(engine, hint.prefix_hashes, until)
        account = self.accounts.setdefault(tenant, _TenantRetentions())
        account.named[hint.name] = self._all[tenant, hint.name] = retention
        self._positions += _positions_of(retention)
        self._hold(tenant, retention, engine.shape, now)
        self._stats.hints["retained"] += 1
        self.fit(tenant)

    def release(self, tenant: Tenant, name: str) -> bool:
        """False if there is no such name."""
        retention = self.get(tenant, name)
        if retention is None:
            return False
        account = self.accounts[tenant]
        self._let_go(account, retention)
        self._positions -= _positions_of(retention)
        del account.named[name], self._all[tenant, name]
        if not account.named:
            del self.accounts[tenant]
        return True

    def release_all(self, tenant: Tenant) -> None:
        for name in list(self.accounts.get(tenant, _TenantRetentions()).named):
            self.release(tenant, name)

    def fit(self, tenant: Tenant) -> None:
        """Bring the tenant, and all together, within their budgets."""
        accounts = self.accounts
        while tenant in accounts and accounts[tenant].size > self._budget(tenant):
            self._cut_short(accounts[tenant])
        while self.size > self._storage.index.ram.capacity * _PART_OF_SHARE:
            self._cut_short(next(iter(self._held.values())))
        while self._positions > _MOST_POSITIONS:
            ours = accounts.get(tenant)
            is_greedy = ours is not None and len(ours.named) > len(self._all) / len(accounts)
            giver = tenant if is_greedy else next(iter(self._all))[0]
            self.release(giver, next(iter(accounts[giver].named)))

    def tick(self, now: float) -> None:
        """They take turns at being checked."""
        for _ in range(min(len(self._all), _CHECKED_PER_TICK)):
            (tenant, name), retention = next(iter(self._all.items()))
            self._all.move_to_end((tenant, name))
            if retention.until <= now:
                self.release(tenant, name)
            else:
                self.fit(tenant)  # its share shrinks as others come

    def _budget(self, tenant: Tenant) -> float:
        shares = self._storage.index.ram.shares
        budget = self.quotas.of(tenant.id) or shares.share * _PART_OF_SHARE
        return min(budget, shares.quota(tenant), shares.capacity * _PART_OF_SHARE)

    def _hold(self, tenant: Tenant, retention: Retention, shape: Shape, now: float) -> None:
        """As much of its head as the budget allows, and the windows at its end if that is all."""
        index, hashes, budget = self._storage.index, retention.prefix_hashes, self._budget(tenant)
        windows = shape.needed_windows(len(hashes) * shape.geometry.chunk_tokens)
        count = len(hashes)
        size = count * shape.full.size + sum(each.size for at in windows for each in windows[at])
        if size > budget:
            count = min(count, int(budget // shape.full.size)) if shape.full.size else 0
            size, windows = count * shape.full.size, {}
            self._stats.hints["cut_short"] += 1
        positions = index.path(hashes[:count], shape.table, Visit(now))
        index.assign(positions, tenant)
        leaves = [shape.windows_of(positions[at]) for at in windows]
        retention.hold, retention.size = self._storage.holds.keep(self, positions + leaves), size
        account = self.accounts[tenant]
        account.held[retention] = None
        self._held[retention] = account
        account.size += size
        self.size += size

    def _cut_short(self, account: _TenantRetentions) -> None:
        self._let_go(account, next(iter(account.held)))
        self._stats.hints["cut_short"] += 1

    def _let_go(self, account: _TenantRetentions, retention: Retention) -> None:
        if retention.hold is not None:
            self._storage.holds.release(retention.hold)
            del account.held[retention], self._held[retention]
            account.size -= retention.size
            self.size -= retention.size
            retention.hold = None


def _positions_of(retention: Retention) -> int:
    return _POSITIONS_PER_NAME + len(retention.prefix_hashes)
