"""Decides how much of a request's prefix is loaded, and orders the load."""

import itertools
from collections.abc import Iterable

from kvtier.engine.scheduler import block_tables, policy
from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.engine.scheduler.prefill_speed import PrefillSpeed
from kvtier.engine.scheduler.session import ServerSession
from kvtier.engine.scheduler.sharing import Leaders
from kvtier.engine.scheduler.state import (
    ForkStatus,
    HandoffRole,
    LoadPlan,
    LoadStatus,
    RequestState,
)
from kvtier.engine.transfer import Load
from kvtier.protocol import LookupResult


class Loads:
    def __init__(self, session: ServerSession, speed: PrefillSpeed) -> None:
        self.under_way: set[str] = set()  # by request id
        self.leaders = Leaders(speed, self.under_way)
        self._session = session
        self._speed = speed
        self._numbers = itertools.count()
        self._new: dict[str, Load] = {}
        self._orphans: set[str] = set()  # loads under way whose requests have ended

    def plan(self, state: RequestState, on_device: int, step_seconds: float) -> int | None:
        """How many tokens beyond the device's own to load. None while it must wait to know.

        A request that loads sits out at least one step, which takes `step_seconds`.
        """
        state.load.plan = None
        state.load.shared = self._session.forks.shared(state.request.id)
        self.leaders.remove(state.request.id)
        if not (state.may_start_load and self._session.result_can_come(state)):
            return 0
        state.load.declined = 0
        if self._device_has_all(state, on_device):
            return 0
        if state.ticket.lookup is None or self._follow(state, on_device):
            return None
        result = self._latest_result(state, on_device)
        lookup = state.ticket.lookup
        if result is None or lookup is None:
            return None

        if state.handoff.role is HandoffRole.DECODER:
            step_seconds = 0.0  # computing is the prefiller's job
        choice = policy.best(self._speed, on_device, self._options(state, result, step_seconds))
        state.load.declined = max(0, self._tokens_in(state, result.hit) - choice.end)
        if state.load.fork is ForkStatus.STOPPING:
            state.load.declined += state.load.past_fork
        if choice.end == on_device or self._is_leftover(state, on_device, choice.end):
            return 0
        tiers = None if lookup.awaits else result.tiers
        plan = LoadPlan(self._session.geometry, lookup.prefix_hashes, tiers, on_device, choice.end)
        state.load.plan = plan
        needs_reads = choice.end > self._tokens_in(state, result.ready)
        self.leaders.add(state, plan, result.wait if needs_reads else 0.0)
        return plan.end - plan.start

    def order(self, state: RequestState, tables: BlockTables) -> None:
        """The engine has taken the latest plan, and has allocated its blocks."""
        plan = state.load.plan
        assert plan is not None
        chunks = block_tables.to_load(
            plan.geometry, plan.prefix_hashes, tables, plan.start, plan.end
        )
        read_timeout = policy.read_timeout(self._speed, plan.start, plan.end)
        load = Load(next(self._numbers), state.ticket.number, chunks, read_timeout)
        self._new[state.request.id] = load
        self.under_way.add(state.request.id)
        state.load.status = LoadStatus.TRIED

    def take_new(self) -> dict[str, Load]:
        loads, self._new = self._new, {}
        return loads

    def ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.under_way.discard(request_id)
            if request_id in self._orphans:
                self._orphans.remove(request_id)
                self.leaders.remove(request_id)

    def request_started(self, state: RequestState) -> None:
        """If it is preempted, it may load again."""
        load = state.load
        load.status, load.fork = LoadStatus.UNTRIED, ForkStatus.UNSEEN
        load.lead, load.is_repeat = None, False
        self.leaders.remove(state.request.id)

    def request_finished(self, state: RequestState) -> None:
        state.load.lead = None
        if state.request.id in self.under_way:
            self._orphans.add(state.request.id)
        else:
            self.leaders.remove(state.request.id)

    def _device_has_all(self, state: RequestState, on_device: int) -> bool:
        """All whole chunks, but for the last token's block, which the engine always computes."""
        if state.handoff.role is not HandoffRole.NONE:
            return False
        request, geometry = state.request, self._session.geometry
        size, block = geometry.chunk_tokens, geometry.block_tokens
        return min(request.tokens // size * size, request.most_cached // block * block) <= on_device

    def _follow(self, state: RequestState, on_device: int) -> bool:
        """Wait for another's load, unless one has just failed to give the request this chunk."""
        lookup, size = state.ticket.lookup, self._session.geometry.chunk_tokens
        assert lookup is not None
        if not state.request.shares_blocks or on_device < _delivered_end(state):
            return False
        lead = self.leaders.find(lookup.prefix_hashes, on_device, size)
        if lead is not None:
            state.load.lead = lead
        return lead is not None

    def _is_leftover(self, state: RequestState, on_device: int, end: int) -> bool:
        """Of a shared load: a last block that the engine does not share, as with some drafts."""
        if state.handoff.role is HandoffRole.DECODER:
            return False
        return (
            end <= _delivered_end(state) and end - on_device < self._session.geometry.chunk_tokens
        )

    def _latest_result(self, state: RequestState, on_device: int) -> LookupResult | None:
        session, load = self._session, state.load
        if self._is_outdated(state, on_device):
            load.fork = ForkStatus.UNSEEN
            session.look_up(state, on_device)
        else:
            session.refresh(state, on_device)
        if state.ticket.result is None or not load.is_repeat:
            session.pause_for_reply(state)
        load.is_repeat = state.ticket.result is not None
        if session.geometry.has_windows:
            self._stop_at_fork(state, on_device)
            self._pass_fork_without_hit(state, on_device)
        return state.ticket.result

    def _stop_at_fork(self, state: RequestState, on_device: int) -> None:
        session, load, ticket = self._session, state.load, state.ticket
        if load.fork is not ForkStatus.UNSEEN or ticket.lookup is None or ticket.result is None:
            return
        if state.handoff.role is HandoffRole.DECODER or not state.request.shares_blocks:
            return
        end, size = self._tokens_in(state, ticket.result.hit), session.geometry.chunk_tokens
        fork = session.forks.within(ticket.lookup.prefix_hashes, on_device, end, size)
        if fork is not None:
            load.fork, load.past_fork = ForkStatus.STOPPING, end - fork
            session.look_up(state, on_device, limit=fork)
            session.pause_for_reply(state)

    def _pass_fork_without_hit(self, state: RequestState, on_device: int) -> None:
        load, ticket = state.load, state.ticket
        if load.fork is not ForkStatus.STOPPING or ticket.lookup is None or ticket.result is None:
            return
        if self._tokens_in(state, ticket.result.hit) < ticket.lookup.limit:
            load.fork = ForkStatus.PASSED
            self._session.look_up(state, on_device)
            self._session.pause_for_reply(state)

    def _options(
        self, state: RequestState, result: LookupResult, step_seconds: float
    ) -> list[policy.Option]:
        options = [policy.Option(self._tokens_in(state, result.ready), step_seconds)]
        excused = self.leaders.seconds_to_compute() if result.waits else 0.0
        for wait in result.waits:
            seconds = step_seconds + wait.reading + max(0.0, wait.queued - excused)
            options.append(policy.Option(self._tokens_in(state, wait.hit), seconds))
        return options

    def _is_outdated(self, state: RequestState, on_device: int) -> bool:
        """Whether the request has moved on, or the device has lost what the result counted on."""
        ticket, geometry = state.ticket, self._session.geometry
        if ticket.asked_tokens != state.request.tokens:
            return True
        if ticket.lookup is None or ticket.result is None:
            return False
        if state.load.fork is ForkStatus.STOPPING and on_device >= ticket.lookup.limit:
            return True
        counted_on = ticket.lookup.start if geometry.has_windows else ticket.result.floor
        return on_device // geometry.chunk_tokens < counted_on

    def _tokens_in(self, state: RequestState, chunks: int) -> int:
        """How many tokens the request can use of a hit of so many chunks."""
        lookup = state.ticket.lookup
        assert lookup is not None
        tokens = chunks * self._session.geometry.chunk_tokens
        if lookup.tail_end and chunks == len(lookup.prefix_hashes):
            tokens = lookup.tail_end
        return min(tokens, state.request.most_cached)


def _delivered_end(state: RequestState) -> int:
    """The token up to which the load that it waited for has been delivered, or 0."""
    lead = state.load.lead
    return lead.end if lead is not None and lead.is_delivered else 0
