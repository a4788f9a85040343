"""Reads a named prefix into RAM before its request comes, as a ticket that no engine waits for."""

from kvtier.core.eviction.base import Visit
from kvtier.core.index.shards import count_chunks
from kvtier.core.index.tenants import Tenant
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.hints.retention import Retentions
from kvtier.core.requests.lookups import Lookups
from kvtier.core.requests.order import Urgency
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.requests.ticket import Ticket
from kvtier.core.stats.stats import Stats
from kvtier.protocol import Lookup

_AT_ONCE = 2
_GIVE_UP_SECONDS = 30.0
_CHECKED_PER_TICK = 64
_NOBODY = -1


class Warming:
    """Its reads go after those of all requests."""

    def __init__(
        self, retentions: Retentions, lookups: Lookups, planner: Planner, stats: Stats
    ) -> None:
        self.running: list[Ticket] = []
        self._due: dict[tuple[Tenant, str], tuple[float, Engine]] = {}  # when, and who asked
        self._retentions = retentions
        self._lookups = lookups
        self._planner = planner
        self._stats = stats

    def warm(self, engine: Engine, tenant: Tenant, name: str, when: float) -> bool:
        """False if there is no such name."""
        is_known = self._retentions.get(tenant, name) is not None
        if is_known:
            self._due[tenant, name] = when, engine
        return is_known

    def tick(self, now: float) -> None:
        for ticket in list(self.running):
            is_done = ticket.result is not None and ticket.result.ready == ticket.result.hit
            if is_done or ticket.engine.shape is None or now > ticket.arrived + _GIVE_UP_SECONDS:
                self._end(ticket)
        for _ in range(min(len(self._due), _CHECKED_PER_TICK)):
            if len(self.running) == _AT_ONCE:
                return
            key = next(iter(self._due))
            when, engine = self._due.pop(key)
            if when <= now:
                self._begin(engine, *key, now)
            elif self._retentions.get(*key):
                self._due[key] = when, engine

    def _begin(self, asker: Engine, tenant: Tenant, name: str, now: float) -> None:
        retention = self._retentions.get(tenant, name)
        if retention is None:
            return
        engine = retention.engine if retention.engine.shape else asker  # it may have restarted
        if engine.shape is None:
            return
        lookup = Lookup(0, retention.prefix_hashes, tenant=tenant.id)
        order = self._planner.order(Urgency.EXPECTED)
        ticket = Ticket(engine, tenant, lookup, order, now)
        ticket.peer, ticket.visit = _NOBODY, Visit(now)  # with a visit, the policy learns nothing
        self._lookups.look_up(ticket, now)
        self.running.append(ticket)

    def _end(self, ticket: Ticket) -> None:
        self.running.remove(ticket)
        self._lookups.end_plan(ticket)
        self._stats.promoted += count_chunks(ticket.fetched.values())
        for entry in ticket.fetched:
            entry.visit = ticket.visit or entry.visit  # or it would be the first to leave again
        ticket.fetched = {}
        self._lookups.release(ticket)
