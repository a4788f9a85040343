"""A request's claim on its prefix, and the trace that it leaves."""

from enum import Enum, auto

from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Entry, Hold
from kvtier.core.index.listener import Reason
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.order import Order
from kvtier.core.requests.prefetch.plan import PrefetchPlan
from kvtier.core.stats.stats import Stats
from kvtier.protocol import Lookup, LookupResult, Started
from kvtier.protocol.status import RequestTrace


class TicketState(Enum):
    UNANSWERED = auto()  # for want of workers, a turn at the remote, or a hand-off
    PROBING = auto()  # the remote is being asked
    WAITING = auto()  # answered; its prefix is kept and prefetched, and the answer kept true
    LOADING = auto()  # its load has taken the prefetch over
    RELEASED = auto()  # it computes, or has ended


class Ticket:
    def __init__(self, engine: Engine, lookup: Lookup, order: Order, now: float) -> None:
        assert engine.hello is not None and engine.scheduler is not None
        self.engine = engine
        self.peer = engine.scheduler
        self.order = order
        self.arrived = now
        self.trace = RequestTrace(lookup.request_id, engine.hello.name, lookup.prompt_tokens)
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

        self.hit_tokens = 0
        self.shared_tokens = 0  # its hit, had there been a checkpoint where it parts from others
        self.beyond_hit = Reason.NEVER_STORED
        self.within_hit = Reason.LATE  # why a hit was not used after all
        self.note("arrived", now)

    def note(self, event: str, now: float) -> None:
        if "scheduled" not in self.trace.timeline:
            self.trace.timeline[event] = round(now - self.arrived, 6)

    def count_tokens(self, started: Started, stats: Stats, now: float) -> None:
        """Count each prompt token once, and say why the computed ones missed."""
        trace = self.trace
        if trace.tokens or not started.tokens:
            return
        self.note("scheduled", now)
        trace.tokens = {str(source): count for source, count in started.tokens.items() if count}
        totals = stats.of_engine(trace.engine)
        totals.requests += 1
        for source, count in trace.tokens.items():
            totals.tokens[source] += count
        total, computed = sum(trace.tokens.values()), trace.tokens.get("computed", 0)
        unused = max(0, min(self.hit_tokens, total - 1) - (total - computed))
        declined = min(started.declined, computed)
        failed = max(0, unused - declined)
        beyond = Reason.NAMESPACE if trace.differing_fields else self.beyond_hit
        missed, unshared = computed - declined - failed, 0
        if beyond is Reason.NO_CHECKPOINT:
            unshared = min(missed, max(0, total - self.shared_tokens))
        for reason, count in (
            (Reason.CHEAPER, declined),
            (self.within_hit, failed),
            (beyond, missed - unshared),
            (Reason.NEVER_STORED, unshared),
        ):
            if count:
                trace.missed[reason.value] = trace.missed.get(reason.value, 0) + count
                stats.missed[reason.value] += count
