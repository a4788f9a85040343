"""How tenants share a tier: what each one uses, and whose tail makes room."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable

from msgspec import Struct

from kvtier.core.config import Quotas
from kvtier.core.eviction.base import Ranking, any_tail
from kvtier.core.index.entry import Entry
from kvtier.core.index.tenants import Tenant

# Among many tenants a share is less than one prompt, and the policy chooses better than size does.
_LEAST_FLOOD = 1 / 4  # of the tier
_MOST_TRIED = 96

Filter = Callable[[Entry], bool]


class Usage(Struct, gc=False):
    ranking: Ranking[Entry]  # of the tenant's own tails
    quota: float
    used: int = 0


class Shares:
    """Those that have used the tier lately have equal shares, which bind only when it is full."""

    def __init__(self, capacity: int, ranking: Ranking[Entry], idle_seconds: float) -> None:
        self.capacity = capacity
        self.total = 0
        self.usages: dict[Tenant, Usage] = {}
        self.over_quota: dict[Tenant, None] = {}
        self._ranking = ranking
        self._idle_seconds = idle_seconds
        self._quotas = Quotas()
        self._active: OrderedDict[Tenant, None] = OrderedDict()  # the longest quiet first
        self._idle: OrderedDict[Tenant, None] = OrderedDict()
        self._by_size: dict[int, dict[Tenant, None]] = {}  # by the bit length of what they use

    @property
    def share(self) -> float:
        return self.capacity / max(1, len(self._active))

    def used(self, tenant: Tenant) -> int:
        return self.usages[tenant].used if tenant in self.usages else 0

    def quota(self, tenant: Tenant) -> float:
        return self._quotas.of(tenant.id) or math.inf

    def set_limits(self, capacity: int, quotas: Quotas) -> None:
        self.capacity, self._quotas = capacity, quotas
        for tenant, usage in self.usages.items():
            usage.quota = self.quota(tenant)
            self._check_quota(tenant, usage)

    def charge(self, tenant: Tenant, size: int) -> None:
        """A negative size gives it back."""
        usage = self.usages.get(tenant)
        if usage is None:
            usage = self.usages[tenant] = Usage(self._ranking.part(), self.quota(tenant))
            self._active[tenant] = None
        self._resize(tenant, usage.used.bit_length(), (usage.used + size).bit_length())
        usage.used += size
        self.total += size
        self._check_quota(tenant, usage)
        if not usage.used:
            del self.usages[tenant]
            self._active.pop(tenant, None)
            self._idle.pop(tenant, None)

    def touch(self, tenant: Tenant) -> None:
        """It has sent a request."""
        if tenant in self.usages:
            self._idle.pop(tenant, None)
            self._active[tenant] = None
            self._active.move_to_end(tenant)

    def sort_by_last_use(self) -> None:
        """Files are recovered in no order."""
        self._active = OrderedDict.fromkeys(sorted(self._active, key=lambda tenant: tenant.seen))

    def tick(self, now: float) -> None:
        for tenant in list(itertools.islice(self._active, _MOST_TRIED)):
            if tenant.seen > now - self._idle_seconds:
                return
            self._idle[tenant] = self._active.pop(tenant)

    def victim(self, now: float, asker: Tenant, evictable: Filter, may_pass: bool) -> Entry | None:
        """Unless it `may_pass` its share, the asker takes nothing from those within theirs."""
        if self._quotas.sizes and self.used(asker) >= self.quota(asker):
            own = self.worst_of(asker, now, evictable)
            if own is not None:
                return own
        if len(self.usages) > 1:
            victim = self._fair_victim(now, evictable)
            if victim is not None or (self.is_past_share(asker) and not may_pass):
                return victim
        return self._ranking.worst(now, evictable)

    def worst_of(self, tenant: Tenant, now: float, evictable: Filter = any_tail) -> Entry | None:
        return self.usages[tenant].ranking.worst(now, evictable) if tenant in self.usages else None

    def is_past_share(self, tenant: Tenant) -> bool:
        return len(self.usages) > 1 and self.used(tenant) >= self.share

    def protects(self, tenant: Tenant) -> bool:
        """A share that cannot hold one of its tenant's prompts would only keep useless heads."""
        if len(self.usages) < 2 or tenant in self._idle:
            return False
        return max(self.used(tenant), tenant.prompt_bytes) <= self.share

    def _fair_victim(self, now: float, evictable: Filter) -> Entry | None:
        floods = self._larger_than(max(self.share, self.capacity * _LEAST_FLOOD))
        victim = self._first_worst([*itertools.islice(self._idle, 2), *floods], now, evictable)
        if victim is not None:
            return victim

        def is_fair(tail: Entry) -> bool:
            return not self.protects(tail.tenant) and evictable(tail)

        tries = itertools.count()
        victim = self._ranking.worst(now, lambda tail: next(tries) > _MOST_TRIED or is_fair(tail))
        if victim is not None and is_fair(victim):
            return victim
        return self._first_worst(self._larger_than(self.share), now, evictable)

    def _first_worst(self, tenants: list[Tenant], now: float, evictable: Filter) -> Entry | None:
        return next(filter(None, (self.worst_of(each, now, evictable) for each in tenants)), None)

    def _larger_than(self, size: float) -> list[Tenant]:
        """Some of the largest, the very largest first."""
        lengths = sorted((n for n in self._by_size if n >= int(size).bit_length()), reverse=True)
        largest = itertools.chain.from_iterable(self._by_size[length] for length in lengths)
        tenants = [
            each for each in itertools.islice(largest, _MOST_TRIED) if self.used(each) > size
        ]
        return sorted(tenants, key=self.used, reverse=True)

    def _resize(self, tenant: Tenant, old_length: int, new_length: int) -> None:
        if old_length == new_length:
            return
        if old_length:
            del self._by_size[old_length][tenant]
        if new_length:
            self._by_size.setdefault(new_length, {})[tenant] = None

    def _check_quota(self, tenant: Tenant, usage: Usage) -> None:
        if usage.used > usage.quota:
            self.over_quota[tenant] = None
        else:
            self.over_quota.pop(tenant, None)
