"""Whose the chunks are. The server knows a tenant by its id, and never sees its salt."""

import math
from collections import OrderedDict
from weakref import WeakValueDictionary

_REMEMBERED_ERASURES = 1 << 16


class Tenant:
    def __init__(self, tenant_id: bytes) -> None:
        self.id = tenant_id
        self.seen = -math.inf  # its latest request, or the newest of its recovered files
        self.prompt_bytes = 0  # of that request
        self.erasures = 0  # that are under way
        self.erased_at = -math.inf  # when the latest ended, in Unix time


class Tenants:
    """Each lasts as long as an entry or a request refers to it, or its erasure is remembered."""

    def __init__(self) -> None:
        self._by_id: WeakValueDictionary[bytes, Tenant] = WeakValueDictionary()
        self._erased: OrderedDict[Tenant, None] = OrderedDict()
        self.unsalted = self.get(b"")

    def get(self, tenant_id: bytes) -> Tenant:
        tenant = self._by_id.get(tenant_id)
        if tenant is None:
            tenant = self._by_id[tenant_id] = Tenant(tenant_id)
        return tenant

    def note_erasure(self, tenant: Tenant, unix_time: float) -> None:
        tenant.erased_at = unix_time
        self._erased[tenant] = None
        self._erased.move_to_end(tenant)
        if len(self._erased) > _REMEMBERED_ERASURES:
            self._erased.popitem(last=False)
