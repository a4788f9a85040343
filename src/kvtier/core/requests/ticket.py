"""A request's claim on its prefix, and the trace that it leaves."""

from enum import Enum, auto

from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Entry, Hold
from kvtier.core.index.listener import Reason
from kvtier.core.index.tenants import Tenant
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.misses import Misses
from kvtier.core.requests.order import Order
from kvtier.core.requests.prefetch.plan import PrefetchPlan
from kvtier.core.stats.stats import Stats
from kvtier.protocol import ABSENT, TIERS, Lookup, LookupResult, Started
from kvtier.protocol.keys import tenant_name
from kvtier.protocol.status import RequestTrace


class TicketState(Enum):
    UNANSWERED = auto()  # for want of workers, a turn at the remote, or a hand-off
    PROBING = auto()  # the remote is being asked
    WAITING = auto()  # answered; its prefix is kept and prefetched, and the answer kept true
    LOADING = auto()  # its load has taken the prefetch over
    RELEASED = auto()  # it computes, or has ended


class Ticket:
    def __init__(
        self, engine: Engine, tenant: Tenant, lookup: Lookup, order: Order, now: float
    ) -> None:
        assert engine.hello is not None and engine.scheduler is not None
        self.engine = engine
        self.tenant = tenant
        self.peer = engine.scheduler
        self.order = order
        self.arrived = now
        self.trace = RequestTrace(lookup.request_id, engine.name, lookup.prompt_tokens)
        self.trace.tenant = tenant_name(tenant.id)
        self.visit: Visit | None = None

        self.state = TicketState.UNANSWERED
        self.lookup = lookup
        self.asked = now  # when that came
        self.probe_after = 0.0  # 0 until the remote has been asked
        self.shed = False  # it was answered without the remote's answer
        self.result: LookupResult | None = None
        self.tiers = b""  # where each position of its hit was when it was first seen

        self.positions: list[Entry] = []
        self.hold: Hold | None = None  # on the positions
        self.window_holds: list[Hold] = []
        self.path_hold: Hold | None = None  # on the positions, where they have no chunks
        self.trail: dict[Entry, int] = {}  # see `Trails`
        self.plan: PrefetchPlan | None = None
        self.cold: dict[Entry, int] = {}  # needed, and not in RAM at arrival
        self.fetched: dict[Entry, int] = {}  # read for it, and not yet loaded

        self.misses = Misses()
        self.others_tokens = 0  # of another tenant's prompt that began like this one
        self.load_began: float | None = None
        self.note("arrived", now)

    def note(self, event: str, now: float) -> None:
        if "scheduled" not in self.trace.timeline:
            self.trace.timeline[event] = round(now - self.arrived, 6)

    def count(self, started: Started, stats: Stats, now: float) -> None:
        """Count each prompt token once, and say why the computed ones missed."""
        trace = self.trace
        if trace.tokens or not started.tokens:
            return
        self.note("scheduled", now)
        trace.tokens = {str(source): count for source, count in started.tokens.items() if count}
        engine = stats.of_engine(trace.engine)
        engine.saved_seconds += started.saved
        for totals in (engine, stats.tenants.of(self.tenant, now)):
            totals.requests += 1
            for source, count in trace.tokens.items():
                totals.tokens[source] += count
        self._count_misses(started.declined, stats)
        self._count_times(stats)

    def _count_misses(self, declined: int, stats: Stats) -> None:
        trace, misses = self.trace, self.misses
        total, computed = sum(trace.tokens.values()), trace.tokens.get("computed", 0)
        if trace.differing_fields:
            misses.beyond_hit, misses.beyond_until = Reason.NAMESPACE, None
        elif self.others_tokens and misses.beyond_hit is Reason.NEVER_STORED:
            misses.beyond_hit, misses.beyond_until = Reason.SALT, self.others_tokens
        elif misses.beyond_hit is Reason.DIVERGED:
            trace.diverges_at = max(misses.hit_tokens, total - computed)
        for reason, count in misses.count(total, computed, declined):
            trace.missed[reason.value] = trace.missed.get(reason.value, 0) + count
            stats.missed[reason.value] += count

    def _count_times(self, stats: Stats) -> None:
        timeline, tier = self.trace.timeline, self.furthest_tier
        if self.load_began is None or "loaded" not in timeline or tier == "none":
            return
        stats.latencies["wait"][tier].add(timeline.get("read", timeline["loaded"]))
        stats.latencies["load"][tier].add(self.arrived + timeline["loaded"] - self.load_began)

    @property
    def furthest_tier(self) -> str:
        """Of its hit beyond the device's own, when that was first seen."""
        levels = set(self.tiers[self.lookup.start :]) - {ABSENT}
        return TIERS[max(levels)] if levels else "none"
