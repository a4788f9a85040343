"""The first rank's part: tells a `RequestTracker` what SGLang does with each request."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from kvtier.engine.identity.adapters import Adapters
from kvtier.engine.scheduler.prefill_speed import Batch
from kvtier.engine.scheduler.state import Access, Handoff, LoadStatus, Phase, RequestState
from kvtier.engine.scheduler.stops import markers_in, stop_of
from kvtier.engine.scheduler.tracker import RequestTracker
from kvtier.engine.transfer import Load, Store
from kvtier.protocol import SchedulerHello, Stop
from kvtier.settings import Settings
from kvtier.sglang import support
from kvtier.sglang.compat import requests
from kvtier.sglang.compat.engine import Engine, Slots
from kvtier.sglang.request import SglangRequest, hints_of, numbered_pages


class LoadOrder(NamedTuple):
    load: Load
    tokens: int
    is_in_ram: bool


class Decision(NamedTuple):
    """With neither, the request is computed."""

    waits: bool = False
    order: LoadOrder | None = None


class FirstRank:
    def __init__(
        self, settings: Settings, hello: SchedulerHello, engine: Engine, given: Any
    ) -> None:
        assert settings.socket is not None
        self.tracker = RequestTracker(
            settings.socket, hello, _TreeBlocks(), None, settings.prefill_speed
        )
        self._engine = engine
        self._shards = hello.shards
        self._adapters = Adapters(settings.timeout)
        self._markers = markers_in(engine.vocabulary)
        self._priority_sign = 0  # kvtier reads for the lowest first
        if given.enable_priority_scheduling:
            self._priority_sign = 1 if given.schedule_low_priority_values_first else -1

    def arrive(self, request: Any) -> None:
        """Or comes back to the queue, after a retraction."""
        if state := self.tracker.requests.get(request.rid):
            if state.request.native is request:
                self.tracker.preempt(state)
                return
            self._finish(state)  # its id is in use again
        name, adapter, page = "", None, self._engine.page_tokens
        bypass = support.bypass_of(request, page)
        if request.lora_id is not None:
            name, path = self._engine.adapter_of(request)
            if path:
                adapter = self._adapters.identify(request.lora_id, path)
            else:
                bypass = "not cacheable"
        view = SglangRequest(request, page, self._priority_sign, name)
        access = Access.NONE if bypass else Access.FULL
        self.tracker.arrive(view, access, Handoff(), adapter, hints_of(request), bypass)

    def begin_step(self) -> None:
        states = self.tracker.requests.values()
        for state in [state for state in states if requests.has_ended(state.request.native)]:
            self._finish(state)
        self.tracker.begin_step()

    def decide(self, request: Any) -> Decision:
        state = self._state_of(request)
        if state is None or state.load.status is LoadStatus.TRIED:
            return Decision()
        tokens = self.tracker.plan_load(state, request.prefix_len)
        if not tokens:
            return Decision(waits=tokens is None)
        end, result = request.prefix_len + tokens, state.ticket.result
        table = numbered_pages(0, end // self._engine.page_tokens)
        self.tracker.order_load(state, [table] * len(self._engine.pools))
        _view(state).is_loading = True
        (load,) = self.tracker.loads.take_new().values()
        ready = result.ready * self.tracker.session.geometry.chunk_tokens if result else 0
        return Decision(order=LoadOrder(load, tokens, ready >= end))

    def load_ended(self, request: Any, has_loaded: bool) -> None:
        self.tracker.loads.ended([request.rid])
        if state := self._state_of(request):
            _view(state).is_loading, _view(state).has_loaded = False, has_loaded

    def batch_begins(self, batch: Sequence[Any], extends: Sequence[range]) -> None:
        """`extends` has the tokens that each computes, unless they all decode."""
        if extends:
            for state in map(self._state_of, batch):
                if state is not None and state.phase is not Phase.RUNNING:
                    self._start(state)
        prefills = [tokens for tokens in extends if len(tokens) > 1]
        self.tracker.end_step(Batch(prefills, len(batch) - len(prefills)))

    def batch_ended(self) -> None:
        self.tracker.speed.step_done()

    def idle(self) -> None:
        self.tracker.end_step(Batch())
        self.tracker.speed.step_done()

    def store(self, request: Any, slots: Sequence[Slots], tokens: int) -> Store | None:
        """The tree has its first `tokens` tokens now, in these slots."""
        state, page = self._state_of(request), self._engine.page_tokens
        if state is None or state.phase is not Phase.RUNNING:
            return None
        view = _view(state)
        view.inserted = tokens
        view.locked = [numbered_pages(each.start // page, tokens // page) for each in slots]
        self.tracker.compute(state, tokens)
        view.locked = [(), ()]
        return next(iter(self.tracker.stores.take_new()), None)

    def store_ended(self, job: int) -> None:
        """On every rank."""
        self.tracker.stores.reported(job, self._shards)

    def _state_of(self, request: Any) -> RequestState | None:
        state = self.tracker.requests.get(request.rid)
        return state if state is not None and state.request.native is request else None

    def _start(self, state: RequestState) -> None:
        view, plan = _view(state), state.load.plan
        cached = view.tokens_on_device()
        on_device = min(cached, plan.start) if plan and view.has_loaded else cached
        view.fork, view.has_loaded = view.native.swa_branching_seqlen or 0, False
        self.tracker.start(state, cached, on_device)

    def _finish(self, state: RequestState) -> None:
        view = _view(state)
        stop = self._stop_of(view.native)
        phase = Phase.ABORTED if stop == "abort" else Phase.COMPLETED
        self.tracker.finish(state, phase, view.inserted, stop)

    def _stop_of(self, request: Any) -> Stop:
        reason = request.finished_reason.to_json()["type"] if request.finished_reason else "abort"
        if reason == "stop":
            return stop_of(request.output_ids, self._markers)
        return "max_tokens" if reason == "length" else "abort"


def _view(state: RequestState) -> SglangRequest:
    return cast(SglangRequest, state.request)


class _TreeBlocks:
    """Each rank locks a store's pages in its own tree, and SGLang tells of no eviction."""

    capacity = free = 0

    def _nothing(self, blocks: Sequence[int]) -> None:
        pass

    hold = release = evict_first = _nothing

    def next_evicted(self, count: int) -> Iterable[int]:
        return ()

    def contents(self, blocks: Sequence[int]) -> list[object]:
        return [None] * len(blocks)
