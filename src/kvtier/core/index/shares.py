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
_MOST_TRIED = 256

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
        self._large: dict[Tenant, None] = {}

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
            self._file(tenant, usage)

    def charge(self, tenant: Tenant, size: int) -> None:
        """A negative size gives it back."""
        usage = self.usages.get(tenant)
        if usage is None:
            usage = self.usages[tenant] = Usage(self._ranking.part(), self.quota(tenant))
            self._active[tenant] = None
        usage.used += size
        self.total += size
        self._file(tenant, usage)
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

    def sort(self) -> None:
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
            victim = self._fair_victim(now, asker, evictable)
            if victim is not None or (self.is_past_share(asker) and not may_pass):
                return victim
        return self._ranking.worst(now, evictable)

    def worst_of(self, tenant: Tenant, now: float, evictable: Filter = any_tail) -> Entry | None:
        return self.usages[tenant].ranking.worst(now, evictable) if tenant in self.usages else None

    def is_past_share(self, tenant: Tenant) -> bool:
        return len(self.usages) > 1 and self.used(tenant) >= self.share

    def _fair_victim(self, now: float, asker: Tenant, evictable: Filter) -> Entry | None:
        share = self.share
        floods = sorted((each for each in self._large if self.used(each) > share), key=self.used)
        for tenant in (*itertools.islice(self._idle, 2), *reversed(floods)):
            victim = self.worst_of(tenant, now, evictable)
            if victim is not None:
                return victim

        def is_fair(tail: Entry) -> bool:
            # A share that cannot hold one of its tenant's prompts would only keep useless heads.
            tenant = tail.tenant
            is_past = max(self.used(tenant), tenant.prompt_bytes) > share or tenant in self._idle
            return is_past and evictable(tail)

        tries = itertools.count()
        victim = self._ranking.worst(now, lambda tail: next(tries) > _MOST_TRIED or is_fair(tail))
        if victim is not None and is_fair(victim):
            return victim
        return self.worst_of(asker, now, evictable) if self.is_past_share(asker) else None

    def _file(self, tenant: Tenant, usage: Usage) -> None:
        if usage.used > usage.quota:
            self.over_quota[tenant] = None
        else:
            self.over_quota.pop(tenant, None)
        if usage.used > self.capacity * _LEAST_FLOOD:
            self._large[tenant] = None
        else:
            self._large.pop(tenant, None)
