"""Each tenant's requests and tokens, for a bounded number of tenants."""

from collections import OrderedDict

from kvtier.core.index.index import Index
from kvtier.core.index.tenants import Tenant
from kvtier.protocol.status import TenantStatus

MOST_NAMED = 100
_QUIET_SECONDS = 3600.0


class TenantTotals:
    """The quietest gives its place up after an hour, or to one that has a hundredth of a tier."""

    def __init__(self, index: Index) -> None:
        self.named: OrderedDict[Tenant, TenantStatus] = OrderedDict()  # the longest quiet first
        self.other = TenantStatus()
        self._index = index

    def of(self, tenant: Tenant, now: float) -> TenantStatus:
        if tenant not in self.named:
            if len(self.named) == MOST_NAMED and not self._make_room(tenant, now):
                return self.other
            self.named[tenant] = TenantStatus()
        self.named.move_to_end(tenant)
        return self.named[tenant]

    def _make_room(self, tenant: Tenant, now: float) -> bool:
        quietest = next(iter(self.named))
        if quietest.seen <= now - _QUIET_SECONDS:
            del self.named[quietest]
            return True
        if self._is_large(tenant):
            for other in self.named:
                if not self._is_large(other):
                    del self.named[other]
                    return True
        return False

    def _is_large(self, tenant: Tenant) -> bool:
        forests = self._index.ram, self._index.disk
        return any(each.shares.used(tenant) * MOST_NAMED > each.capacity for each in forests)
