"""Decides how much of a request's prefix is loaded, and orders the load."""

import itertools
from collections.abc import Iterable

from kvtier.engine.scheduler import block_tables, policy
from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.engine.scheduler.prefill_speed import PrefillSpeed
from kvtier.engine.scheduler.session import ServerSession
from kvtier.engine.scheduler.state import Decision, HandoffRole, LoadPlan, LoadStatus, RequestState
from kvtier.engine.transfer import Load


class Loads:
    def __init__(self, session: ServerSession, speed: PrefillSpeed) -> None:
        self.under_way: set[str] = set()  # by request id
        self._session = session
        self._speed = speed
        self._numbers = itertools.count()
        self._new: dict[str, Load] = {}

    def plan(self, state: RequestState, on_device: int, others: int) -> int | None:
        """How many tokens beyond the device's own to load. None until the server has answered."""
        state.load.plan = None
        if not (state.may_start_load and self._session.result_can_come(state)):
            return 0
        if self._device_has_all(state, on_device):
            return 0
        if state.ticket.lookup is None:
            return None
        if self._is_outdated(state, on_device):
            self._session.look_up(state, on_device)
        lookup, result = state.ticket.lookup, state.ticket.result
        if result is None:
            return None

        end = self._tokens_in(state, result.hit)
        in_ram = max(on_device, self._tokens_in(state, result.ready))
        state.load.decision = Decision.WAIT
        if end > in_ram and not policy.worth_waiting(
            self._speed, result.wait, end - in_ram, others
        ):
            state.load.decision = Decision.RECOMPUTE
            end = in_ram
        if end <= on_device:
            return 0
        tiers = None if lookup.awaits else result.tiers
        geometry = self._session.geometry
        state.load.plan = LoadPlan(geometry, lookup.prefix_hashes, tiers, on_device, end)
        return end - on_device

    def order(self, state: RequestState, tables: BlockTables) -> None:
        """The engine has taken the latest plan, and has allocated its blocks."""
        plan = state.load.plan
        assert plan is not None
        chunks = block_tables.to_load(
            plan.geometry, plan.prefix_hashes, tables, plan.start, plan.end
        )
        read_timeout = policy.read_timeout(self._speed, plan.end - plan.start)
        load = Load(next(self._numbers), state.ticket.number, chunks, read_timeout)
        self._new[state.request.id] = load
        self.under_way.add(state.request.id)
        state.load.status = LoadStatus.TRIED

    def take_new(self) -> dict[str, Load]:
        loads, self._new = self._new, {}
        return loads

    def ended(self, request_ids: Iterable[str]) -> None:
        self.under_way.difference_update(request_ids)

    def request_started(self, state: RequestState) -> None:
        """If it is preempted, it may load again."""
        state.load.status = LoadStatus.UNTRIED

    def _device_has_all(self, state: RequestState, on_device: int) -> bool:
        if state.handoff.role is not HandoffRole.NONE:
            return False
        tokens, size = state.request.tokens, self._session.geometry.chunk_tokens
        return min(tokens // size * size, tokens - 1) <= on_device

    def _is_outdated(self, state: RequestState, on_device: int) -> bool:
        """Whether the request has moved on, or the device has lost what the result counted on."""
        ticket, geometry = state.ticket, self._session.geometry
        if ticket.asked_tokens != state.request.tokens:
            return True
        if ticket.lookup is None or ticket.result is None:
            return False
        counted_on = ticket.result.floor if geometry.all_full_attention else ticket.lookup.start
        return on_device // geometry.chunk_tokens < counted_on

    def _tokens_in(self, state: RequestState, chunks: int) -> int:
        """The use of a hit of so many chunks. The engine must compute the last token."""
        lookup = state.ticket.lookup
        assert lookup is not None
        tokens = chunks * self._session.geometry.chunk_tokens
        if lookup.tail_end and chunks == len(lookup.prefix_hashes):
            tokens = lookup.tail_end
        return min(tokens, state.request.tokens - 1)
