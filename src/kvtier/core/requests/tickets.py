"""The open tickets: what a scheduler's messages do to them, and whose turn it is to be matched."""

from msgspec.structs import replace

from kvtier.core.chores import Chore, Chores
from kvtier.core.effects import Effects
from kvtier.core.index.entry import SlotState
from kvtier.core.index.listener import Reason
from kvtier.core.requests.changes import Changes
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.lookups import Lookups
from kvtier.core.requests.match import Steps
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.requests.ticket import Ticket, TicketState
from kvtier.core.requests.trails import Trails
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import MAX_OPEN, Close, Lookup, NoNews, ProtocolError, Refresh, Started

_POSITIONS_PER_SLICE = 160
_POSITIONS_PER_TICKET = 16  # what a ticket costs in time beside its positions
_FIRST_IN_QUEUE = 16


class Tickets:
    def __init__(
        self,
        storage: Storage,
        planner: Planner,
        trails: Trails,
        stats: Stats,
        chores: Chores,
        effects: Effects,
        timeout: float,
    ) -> None:
        self.count = 0  # also those of engines that have gone, until they are closed
        self.lookups = Lookups(storage, planner, stats, effects, timeout)
        self.handoffs = self.lookups.handoffs
        self._open: dict[Engine, dict[int, Ticket]] = {}
        self._changes = Changes()
        storage.index.listen(self._changes)
        self._storage = storage
        self._planner = planner
        self._trails = trails
        self._stats = stats
        self._chores = chores
        self._effects = effects

    def get(self, engine: Engine, number: int) -> Ticket | None:
        return self._open.get(engine, {}).get(number)

    def look_up(self, engine: Engine, lookup: Lookup, now: float) -> None:
        tickets = self._open.setdefault(engine, {})
        ticket = tickets.get(lookup.ticket)
        if ticket is not None:
            self.lookups.release(ticket)
            if lookup.offers != ticket.lookup.offers:
                self._end_handoff_stores(ticket.lookup.offers, now)
            ticket.state, ticket.lookup = TicketState.UNANSWERED, lookup
            ticket.asked, ticket.probe_after, ticket.shed = now, 0.0, False
        elif len(tickets) >= MAX_OPEN:
            raise ProtocolError(f"more than {MAX_OPEN} open tickets")
        else:
            order = self._planner.order_of_arrival(engine, lookup.priority)
            tenant = self._storage.index.tenants.get(lookup.tenant)
            ticket = tickets[lookup.ticket] = Ticket(engine, tenant, lookup, order, now)
            self.count += 1
            self._stats.traces.append(ticket.trace)
        self.lookups.look_up(ticket, now)

    def refresh(self, engine: Engine, refresh: Refresh, now: float) -> None:
        """Its engine is about to decide, so it does not wait for its turn among the changes."""
        ticket = self.get(engine, refresh.ticket)
        if ticket is None:
            return
        earlier, moved = ticket.result, refresh.start > ticket.lookup.start
        if moved:
            ticket.lookup = replace(ticket.lookup, start=refresh.start)
        if ticket.state is TicketState.WAITING:
            self.lookups.recheck(ticket, moved, now)
        if ticket.result is earlier:
            self._effects.send(ticket.peer, NoNews(refresh.ticket))

    def begin_load(self, ticket: Ticket, steps: Steps, now: float) -> None:
        """A worker loads these chunks, and its load takes the prefetch over."""
        self.lookups.end_plan(ticket)
        ticket.load_began = ticket.load_began or now
        if ticket.state is TicketState.WAITING:
            ticket.state = TicketState.LOADING
        for entry, bit in zip(steps.entries, steps.masks, strict=True):
            if not ticket.cold.get(entry, 0) & bit:
                continue
            ticket.cold[entry] &= ~bit
            self._stats.prefetches["on_time" if entry.ram & bit else "late"] += 1
            coming = entry.ram | self._storage.ram.filling(entry, SlotState.READING)
            if coming & bit and entry in ticket.fetched:
                ticket.fetched[entry] &= ~bit

    def start(self, engine: Engine, started: Started, now: float) -> None:
        ticket = self.get(engine, started.ticket)
        if ticket is None:
            return
        if ticket.state in (TicketState.UNANSWERED, TicketState.PROBING) and ticket.lookup.awaits:
            ticket.misses.beyond_hit = Reason.LATE
        if ticket.state is TicketState.WAITING and engine.has_other_machines:
            ticket.misses.within_hit = Reason.OTHER_MACHINE  # it has not even tried our part
        ticket.count(started, self._stats, now)
        if engine.shape and not engine.shape.full.shards and ticket.path_hold is None:
            # Only these empty entries can link its windows to those of requests that part from it.
            ticket.path_hold = self._storage.holds.keep(self, ticket.positions)
        self.lookups.release(ticket)
        self._end_handoff(ticket.lookup.awaits)

    def close(self, engine: Engine, close: Close, now: float) -> None:
        ticket = self._open.get(engine, {}).pop(close.ticket, None)
        if ticket is not None:
            self._close(ticket, close, now)

    def close_all(self, engine: Engine, now: float) -> None:
        self._chores.add(self._close_each(self._open.pop(engine, {}), now))

    def workers_changed(self, engine: Engine) -> None:
        if engine.shape or engine.trouble:
            for ticket in self._open.get(engine, {}).values():
                if ticket.state is TicketState.UNANSWERED:
                    self.lookups.unanswered.wake(ticket)
                elif ticket.hold is not None:
                    self._changes.lost(ticket.hold)  # it missed the news in between

    def tick(self) -> None:
        if self._changes.everything_changed:
            self._changes.everything_changed = False
            self._chores.add(self._recheck_all())
        owners = [plan.owner for plan in self._planner.backlog.payers.items[:_FIRST_IN_QUEUE]]
        self._changes.tick([each.hold for each in owners if isinstance(each, Ticket) and each.hold])

    def advance(self, now: float) -> bool:
        """Match a slice of the tickets that are due. True if there may be more."""
        more = self.handoffs.expire(now)
        more |= self._changes.collect()
        work = 0
        while work < _POSITIONS_PER_SLICE:
            ticket = self._match_next(now)
            if ticket is None:
                return more
            work += _POSITIONS_PER_TICKET + len(ticket.positions)
        return True

    def _match_next(self, now: float) -> Ticket | None:
        lookups = self.lookups
        if ticket := lookups.unanswered.take(now) or lookups.probes.next_in_queue():
            if ticket.state is TicketState.UNANSWERED:
                lookups.look_up(ticket, now)
            return ticket
        if changed := self._changes.take():
            ticket, lost = changed
            lookups.recheck(ticket, lost, now)
            return ticket
        return lookups.probes.repeat_next(now)

    def _close(self, ticket: Ticket, close: Close, now: float) -> None:
        self.count -= 1
        self.lookups.release(ticket)
        lookup, shape = ticket.lookup, ticket.engine.shape
        self._trails.end(ticket, lookup.prompt_tokens + close.output_tokens - 1, now)
        if ticket.path_hold is not None:
            self._storage.holds.release(ticket.path_hold)
        self._end_handoff(lookup.awaits)
        if close.completed:
            self._end_handoff_stores(lookup.offers, now)
        else:
            self._end_handoff(lookup.offers)
        if ticket.visit is not None:
            self._storage.index.policy.end(ticket.visit, close.output_tokens, close.stop, now)
        if shape and ticket.trace.tokens and not lookup.is_handed_over:
            self._effects.record(ticket.arrived, lookup, close, shape.geometry.chunk_tokens)

    def _end_handoff_stores(self, name: str, now: float) -> None:
        self.handoffs.end_stores(name, now)
        self.lookups.unanswered.handoff_changed(name)

    def _end_handoff(self, name: str) -> None:
        self.handoffs.end(name)
        self.lookups.unanswered.handoff_changed(name)

    def _close_each(self, tickets: dict[int, Ticket], now: float) -> Chore:
        work = 0
        while tickets:
            number, ticket = tickets.popitem()
            work += _POSITIONS_PER_TICKET + len(ticket.positions)
            self._close(ticket, Close(number), now)
            if work >= _POSITIONS_PER_SLICE:
                work = 0
                yield

    def _recheck_all(self) -> Chore:
        for tickets in list(self._open.values()):
            for ticket in tickets.values():
                if ticket.hold is not None:
                    self._changes.lost(ticket.hold)
            yield
