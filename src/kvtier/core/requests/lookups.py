"""Answers a ticket's lookup, and keeps its prefix safe and on its way to RAM."""

from kvtier.core.effects import Effects
from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Entry
from kvtier.core.index.shards import count_chunks
from kvtier.core.requests.handoffs import Handoffs
from kvtier.core.requests.match import PrefixMatch
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.requests.probes import Probes
from kvtier.core.requests.ticket import Ticket, TicketState
from kvtier.core.requests.unanswered import Unanswered
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import ABSENT, DISK, RAM, REMOTE, LookupResult, NoNews, Wait

_WORKERS_SECONDS = 1.0  # after a restart, workers reconnect a moment later than their scheduler


class Lookups:
    def __init__(
        self, storage: Storage, planner: Planner, stats: Stats, effects: Effects, timeout: float
    ) -> None:
        self.handoffs = Handoffs(storage)
        self.unanswered = Unanswered()
        self.probes = Probes(storage, self.unanswered.wake, timeout)
        storage.index.listen(self.unanswered)
        storage.index.listen(self.probes)
        self._storage = storage
        self._planner = planner
        self._stats = stats
        self._effects = effects
        self._timeout = timeout

    def look_up(self, ticket: Ticket, now: float) -> None:
        """Match, answer, hold, prefetch. If more may be found soon, it comes here again then."""
        shape, index = ticket.engine.shape, self._storage.index
        if shape is None:
            self._wait_for_workers(ticket, now)
            return
        if ticket.hold is None:
            ticket.positions = index.path(ticket.lookup.prefix_hashes, shape.table, Visit(now))
            index.assign(ticket.positions, ticket.tenant)
        match = PrefixMatch(ticket.lookup, ticket.positions, shape, self._storage, now)
        may_find_more = match.hit < match.limit and self._may_find_more(ticket, now)
        if not may_find_more:
            self.unanswered.remove(ticket)
            self.probes.answered(ticket, match, now)
            ticket.state = TicketState.WAITING
            is_first = ticket.result is None and bool(ticket.lookup.request_id)
            self._answer(ticket, match, now)  # it is on its way before any bookkeeping is done
            if is_first:
                self._stats.latencies["lookup"][ticket.furthest_tier].add(now - ticket.arrived)
        is_new = ticket.hold is None
        if is_new:
            ticket.hold = self._storage.holds.keep(ticket, ticket.positions)
        if ticket.visit is None:
            ticket.tiers = match.tiers
            self._visit(ticket, match, now)
        if is_new or not may_find_more:
            self._plan(ticket, match)
        if may_find_more:
            self._wait_for_more(ticket, match, now)
            if is_new and (ticket.lookup.awaits or not self.probes.is_quick(ticket)):
                self._effects.send(ticket.peer, NoNews(ticket.lookup.ticket))

    def recheck(self, ticket: Ticket, replan: bool, now: float) -> None:
        """Tell its scheduler how the prefetch is getting on, and if the hit has changed."""
        shape, earlier = ticket.engine.shape, ticket.result
        if shape is None or earlier is None:
            return
        match = PrefixMatch(ticket.lookup, ticket.positions, shape, self._storage, now)
        self._answer(ticket, match, now)
        if replan or match.hit != earlier.hit:
            self._plan(ticket, match)

    def end_plan(self, ticket: Ticket) -> None:
        plan, ticket.plan = ticket.plan, None
        if plan is not None:
            _merge(ticket.fetched, plan.fetched)
            self._planner.remove(plan)

    def release(self, ticket: Ticket) -> None:
        self.unanswered.remove(ticket)
        self.probes.forget(ticket)
        self.end_plan(ticket)
        self._stats.prefetches["wasted"] += count_chunks(ticket.fetched.values())
        for hold in filter(None, (*ticket.window_holds, ticket.hold)):
            self._storage.holds.release(hold)
        ticket.state, ticket.hold, ticket.window_holds = TicketState.RELEASED, None, []
        ticket.positions, ticket.cold, ticket.fetched = [], {}, {}

    # Before the answer.

    def _wait_for_workers(self, ticket: Ticket, now: float) -> None:
        engine, lookup = ticket.engine, ticket.lookup
        deadline = engine.joined + _WORKERS_SECONDS
        if now < deadline and lookup.prefix_hashes and not engine.trouble:
            self.unanswered.wake_at(ticket, deadline)
            self._effects.send(ticket.peer, NoNews(lookup.ticket))
            return
        self.release(ticket)
        self._send(ticket, LookupResult(lookup.ticket, lookup.attempt))

    def _may_find_more(self, ticket: Ticket, now: float) -> bool:
        if self._handoff_may_grow(ticket, now):
            return True
        if ticket.probe_after or not self._is_for_remote(ticket):
            return False
        return now < self.probes.deadline(ticket)

    def _wait_for_more(self, ticket: Ticket, match: PrefixMatch, now: float) -> None:
        deadline = self.probes.deadline(ticket)
        if self._handoff_may_grow(ticket, now):
            deadline = ticket.asked + self._timeout
            self.unanswered.await_handoff(ticket)
        if self._is_for_remote(ticket):
            if now < ticket.probe_after:
                deadline = ticket.probe_after
            elif self.probes.start_or_queue(ticket, match, now):
                return
        self.unanswered.wake_at(ticket, deadline)

    def _handoff_may_grow(self, ticket: Ticket, now: float) -> bool:
        name = ticket.lookup.awaits
        return bool(name) and now < ticket.asked + self._timeout and self.handoffs.may_grow(name)

    def _is_for_remote(self, ticket: Ticket) -> bool:
        """A hand-off that is made on this node is not."""
        remote = self._storage.remote
        if remote is None or not remote.readable or ticket.tenant.erasures:
            return False
        return ticket.lookup.awaits not in self.handoffs.leases

    # The answer.

    def _answer(self, ticket: Ticket, match: PrefixMatch, now: float) -> None:
        lookup, ready, tiers = ticket.lookup, match.longest(RAM), match.tiers
        ticket.tiers = _as_first_seen(ticket.tiers, tiers)
        waits = self._waits(ticket, match, ready) if ready < match.hit else []
        # A hand-off should be in RAM, so the prefiller stores even what the disk has.
        stored = match.stored(RAM if lookup.offers else DISK)
        if ticket.engine.writes_back and not lookup.offers:
            stored = self._storage.ram.devices.end_of_run(lookup.prefix_hashes, stored, match.hit)
        result = LookupResult(
            lookup.ticket,
            lookup.attempt,
            match.hit,
            ready,
            match.floor,
            stored,
            waits,
            ticket.tiers,
            write_back=ticket.engine.writes_back,
        )
        if match.shape.windows:
            result.shared = match.shared
            result.ends = match.ends() if ticket.engine.has_other_machines else None
        if result != ticket.result:
            self._send(ticket, result)
        ticket.misses.explain(lookup, match, bool(lookup.awaits) or ticket.shed, self._stats)
        if ticket.misses.hit_tokens and not waits and "read" not in ticket.trace.timeline:
            ticket.note("read", now)

    def _send(self, ticket: Ticket, result: LookupResult) -> None:
        ticket.result = result
        self._effects.send(ticket.peer, result)

    def _waits(self, ticket: Ticket, match: PrefixMatch, ready: int) -> list[Wait]:
        storage, cold = self._storage, match.needed.cold
        speeds = {DISK: storage.disks.read_speed}
        if storage.remote:
            speeds[REMOTE] = storage.remote.read_speed
        ahead = self._planner.backlog.bytes_ahead(ticket.order, cold)
        waits = []
        for hit in match.splits():
            sizes = {level: size for level in speeds if (size := match.bytes_from(level, hit))}
            if hit > ready and sizes:
                reading = sum(size / speeds[level] for level, size in sizes.items())
                waits.append(Wait(hit, ahead / speeds[max(sizes)], reading))
        return waits

    # After it.

    def _visit(self, ticket: Ticket, match: PrefixMatch, now: float) -> None:
        """The request's first lookup is a use of its prefix, cached or not."""
        lookup, shape, stats = ticket.lookup, match.shape, self._stats
        count = len(match.positions) - 1 if lookup.tail_end else len(match.positions)
        hashes, chunk_tokens = lookup.prefix_hashes[:count], shape.geometry.chunk_tokens
        ticket.visit = self._storage.index.policy.visit(hashes, shape.position_bytes, now)
        used = match.positions[:count]
        if shape.windows:
            used += self._visit_windows(match, count)
        for entry in used:
            entry.visit = ticket.visit
        self._storage.touch(ticket.tenant, count * shape.position_bytes, now)
        if not lookup.is_handed_over:
            usable = [] if lookup.bypass else hashes
            stats.sizing.observe(
                usable, shape.position_bytes, chunk_tokens, lookup.prompt_tokens, ticket.visit
            )
            self._storage.ram.devices.observe(usable, match.start, ticket.engine.id)
        differing, others_tokens = stats.note_prompt(lookup, ticket.engine.namespace)
        if not (match.hit or lookup.bypass):
            ticket.trace.differing_fields, ticket.others_tokens = differing, others_tokens
        if lookup.offers:
            self.handoffs.begin(ticket.engine.id, lookup, match)
        self._storage.refill(used, now)

    def _visit_windows(self, match: PrefixMatch, count: int) -> list[Entry]:
        """Gives those that the request uses. Those that it has passed are evicted first."""
        index, shape = self._storage.index, match.shape
        for leaf in match.passed_windows():
            index.ram.evict_first(leaf)
            index.disk.evict_first(leaf)
        ends = {min(match.hit, count), count}
        used = {at for end in ends for at in range(shape.geometry.first_window(end), end)}
        return list(filter(None, [match.windows[at] for at in sorted(used)]))

    def _plan(self, ticket: Ticket, match: PrefixMatch) -> None:
        """Queue what a load would need."""
        self.end_plan(ticket)
        steps = match.needed
        if not steps.entries:
            return
        if match.shape.windows:
            leaves = [entry for entry in steps.entries if entry.position is not entry]
            self._keep_windows(ticket, leaves)
        ticket.plan = self._planner.add(ticket, ticket.engine.id, ticket.order, steps)
        _merge(ticket.cold, ticket.plan.cold)

    def _keep_windows(self, ticket: Ticket, leaves: list[Entry]) -> None:
        kept = {leaf for hold in ticket.window_holds for leaf in hold.entries}
        new = [leaf for leaf in leaves if leaf not in kept]
        if new:
            ticket.window_holds.append(self._storage.holds.keep(ticket, new))


def _as_first_seen(earlier: bytes, tiers: bytes) -> bytes:
    """A chunk that only the device had at first counts under the tier that it has come to since."""
    earlier = earlier[: len(tiers)]
    if ABSENT in earlier:
        pairs = zip(earlier, tiers, strict=False)
        earlier = bytes([level if first == ABSENT else first for first, level in pairs])
    return earlier + tiers[len(earlier) :]


def _merge(chunks: dict[Entry, int], more: dict[Entry, int]) -> None:
    both = {entry: chunks[entry] | more[entry] for entry in chunks if entry in more}
    chunks.update(more)
    chunks.update(both)
