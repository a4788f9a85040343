"""Follows each request from its arrival to its last store. The methods are in that order."""

from collections import Counter
from collections.abc import Sequence

from kvtier.engine.identity.adapters import AdapterIdentity
from kvtier.engine.scheduler.block_tables import SavedState
from kvtier.engine.scheduler.interfaces import BlockTables, CacheEvents, DeviceBlocks, EngineRequest
from kvtier.engine.scheduler.loads import Loads
from kvtier.engine.scheduler.prefill_speed import Batch, PrefillSpeed
from kvtier.engine.scheduler.session import ServerSession
from kvtier.engine.scheduler.stalls import StallTimer
from kvtier.engine.scheduler.state import Access, Handoff, LoadStatus, Phase, RequestState
from kvtier.engine.scheduler.stores import Stores
from kvtier.engine.transfer import Load, Store
from kvtier.protocol import SchedulerHello, Source

_STALL_REPORT_SECONDS = 0.1


class RequestTracker:
    """All of it runs on the engine's loop, so none of it waits longer than `Pauses` allows."""

    def __init__(
        self,
        socket: str,
        hello: SchedulerHello,
        blocks: DeviceBlocks,
        events: CacheEvents | None,
        prefill_speed: float | None = None,
    ) -> None:
        self.requests: dict[str, RequestState] = {}  # those that have not finished, by id
        self.speed = PrefillSpeed(prefill_speed)
        self.session = ServerSession(socket, hello, events)
        self.loads = Loads(self.session, self.speed)
        self.stores = Stores(self.session, blocks, hello.shards, events)
        self._stalls = StallTimer(self.speed)
        self._prompt_tokens: Counter[Source] = Counter()
        self._step_seconds = 0.0  # of the next step, if it only decodes
        self._deferred = False  # in this step, a request waits for an answer or a leader

    @property
    def is_idle(self) -> bool:
        """The engine steps only to hear of its transfers."""
        return bool(self.loads.under_way or self.stores.pending) and not self.speed.computing

    def arrive(
        self,
        request: EngineRequest,
        access: Access,
        handoff: Handoff,
        adapter: AdapterIdentity | None,
    ) -> RequestState:
        """Its lookup goes out at once, so that the prefetch runs while it queues."""
        state = RequestState(request, access, handoff, adapter, self.session.new_ticket())
        self.requests[request.id] = state
        self.session.open_ticket(state)
        return state

    def plan_load(self, state: RequestState, on_device: int) -> int | None:
        """How many tokens beyond the device's own to load. None: ask again in the next step."""
        self.session.poll(expecting=True)
        self.preempt(state)  # the engine asks only about requests that are not running
        tokens = self.loads.plan(state, on_device, self._step_seconds)
        if tokens is None:
            self._deferred = True
        return tokens

    def order_load(self, state: RequestState, tables: BlockTables) -> None:
        self.loads.order(state, tables)

    def begin_step(self) -> None:
        self.session.poll(expecting=bool(self.stores.pending))

    def start(self, state: RequestState, cached: int, on_device: int, replayed: int = 0) -> None:
        """It computes its first step, or the first since it was preempted, after `cached` tokens.

        `on_device` of those were the device's own hit. It computes `replayed` tokens of its hit
        again, for the groups that are rebuilt.
        """
        loaded = state.load.status is LoadStatus.TRIED and cached > on_device
        tokens: dict[Source, int] = {}
        if state.phase is Phase.WAITING:
            tokens = _sources(state, cached, on_device)
        self._prompt_tokens.update(tokens)
        state.phase = Phase.RUNNING
        self.session.report_start(state, tokens, state.load.declined + replayed)
        self.loads.request_started(state)
        self.stores.request_started(state, cached, loaded)

    def compute(self, state: RequestState, computed: int, saved: Sequence[SavedState] = ()) -> None:
        """After this step it has KV for `computed` tokens."""
        self.stores.order(state, computed, saved)

    def preempt(self, state: RequestState) -> None:
        if state.phase is Phase.RUNNING:
            state.phase = Phase.PREEMPTED

    def stop_storing(self, state: RequestState) -> None:
        """Its KV may not be what its keys stand for."""
        state.access &= ~Access.STORE

    def end_step(self, batch: Batch) -> tuple[dict[str, Load], list[Store]]:
        """Returns the transfers that go to the workers with this batch."""
        self.speed.step_scheduled(batch)
        self._report_stalls(self._deferred or bool(self.loads.under_way))
        self._deferred = False
        self._step_seconds = self.speed.decode_seconds if batch.decodes else 0.0
        return self.loads.take_new(), self.stores.take_new()

    def finish(self, state: RequestState, phase: Phase, computed: int | None) -> None:
        """It has KV for `computed` tokens, or None if that cannot be trusted."""
        del self.requests[state.request.id]
        was_running = state.phase is Phase.RUNNING
        state.phase = phase
        if was_running and computed is not None:
            self.session.poll()
            self.stores.order(state, computed)
        self.loads.request_finished(state)
        self.stores.request_finished(state)

    def take_prompt_tokens(self) -> dict[Source, int]:
        """By source, since they were last taken."""
        tokens = dict(self._prompt_tokens)
        self._prompt_tokens.clear()
        return tokens

    def change_namespace(self, namespace: dict[str, str]) -> None:
        """The requests that have KV of the old one store no more."""
        for state in self.requests.values():
            if state.phase is Phase.RUNNING or state.load.status is LoadStatus.TRIED:
                self.stop_storing(state)
        self.session.change_namespace(namespace)

    def close(self) -> None:
        self.session.close()

    def _report_stalls(self, waiting_for_kv: bool) -> None:
        self._stalls.step_scheduled(waiting_for_kv)
        least = _STALL_REPORT_SECONDS if waiting_for_kv else 0
        if self._stalls.seconds > least and self.session.usable:
            self.session.report_stall(self._stalls.take())


def _sources(state: RequestState, cached: int, on_device: int) -> dict[Source, int]:
    tokens: dict[Source, int] = {
        "device": on_device,
        "computed": state.request.prompt_tokens - cached,
    }
    load = state.load
    if load.status is LoadStatus.TRIED and load.plan is not None and cached > on_device:
        tokens |= load.plan.sources(cached)
    else:
        tokens["handoff"] = cached - on_device  # another connector brought them
    return {source: count for source, count in tokens.items() if count}
