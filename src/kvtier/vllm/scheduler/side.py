"""The connector in the scheduler: tells a `RequestTracker` what vLLM does with each request."""

from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.request import RequestStatus

from kvtier.engine.identity.adapters import Adapters
from kvtier.engine.scheduler.prefill_speed import Batch
from kvtier.engine.scheduler.state import (
    Access,
    Handoff,
    HandoffRole,
    LoadStatus,
    Phase,
    RequestState,
)
from kvtier.engine.scheduler.tracker import RequestTracker
from kvtier.protocol import SchedulerHello, Source
from kvtier.settings import Settings
from kvtier.vllm import compat, support
from kvtier.vllm.machines import count_machines
from kvtier.vllm.metadata import ConnectorMetadata, WorkerMetadata, engine_id, engine_name
from kvtier.vllm.scheduler import handoff, namespace
from kvtier.vllm.scheduler.checkpoints import CheckpointHooks, widen_draft_windows
from kvtier.vllm.scheduler.events import events_for
from kvtier.vllm.scheduler.hints import hints_of, params_for_caller
from kvtier.vllm.scheduler.request import VllmBlocks, VllmRequest, tokens_with_kv
from kvtier.vllm.scheduler.stops import Stops
from kvtier.vllm.scheduler.weights import VllmWeightWatch

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SchedulerSide:
    """`alone` is false beside other connectors. Hand-offs are then theirs."""

    def __init__(
        self, settings: Settings, vllm_config: Any, kv_cache_config: Any, manager: Any, alone: bool
    ) -> None:
        assert settings.socket is not None
        core = compat.enclosing_core()
        hello = _hello(settings, vllm_config, kv_cache_config, manager)
        hello.machines = count_machines(vllm_config.parallel_config, core)
        widen_draft_windows(vllm_config, kv_cache_config, manager)
        block_tokens, self._hash_tokens = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
        self._lookahead = vllm_config.num_prefill_lookahead_tokens
        self._config = vllm_config
        self._manager = manager
        self._alone = alone
        self._recurrent = any(group.recurrent for group in hello.groups)
        self._keep_partial_loads = len(hello.groups) == 1 and hello.groups[0].window is None
        self._replay_tokens = _replay_tokens(kv_cache_config)
        if self._keep_partial_loads and hello.machines == 1 and manager.enable_caching:
            hello.device_tokens = manager.block_pool.num_gpu_blocks * hello.groups[0].block_tokens
        self._stops = Stops(vllm_config.model_config)
        self._adapters = Adapters(settings.timeout)
        self._blocks = VllmBlocks(manager.block_pool)
        self._events = events_for(vllm_config, manager, hello.groups, self._hash_tokens)
        self.tracker = RequestTracker(
            settings.socket, hello, self._blocks, self._events, settings.prefill_speed
        )
        stops_at_end = not self._lookahead and block_tokens == self._hash_tokens
        self._checkpoints = CheckpointHooks(
            self.tracker, manager, hello.groups, vllm_config.cache_config, stops_at_end
        )
        if vllm_config.speculative_config and self.tracker.session.geometry.has_windows:
            self._checkpoints.store_before_freeing(manager.coordinator)
        file_bytes = namespace.size_of_files(vllm_config, settings.weights_id)
        self.weights = VllmWeightWatch(self.tracker, vllm_config, core, manager, file_bytes)

    @property
    def needs_steps(self) -> bool:
        """Only a step reaches the workers, or publishes events."""
        machines = self.tracker.session.machines
        if self.tracker.stores.pending or (machines and machines.has_orders):
            return True
        if self._events is None or self.weights.is_paused:  # its workers may be asleep
            return False
        return self._events.has_news or self.tracker.session.awaits_places

    def arrive(self, request: Any) -> None:
        access, its_handoff = Access.FULL, Handoff()
        bypass = support.bypass_of(self._config, request)
        if bypass:
            access = Access.NONE
        elif self._alone:
            its_handoff = self._prepare_handoff(request)
        elif handoff.is_decoder(request):
            access = Access.STORE  # another connector brings its KV
        lora, adapter = request.lora_request, None
        if lora:
            adapter = self._adapters.identify(lora.lora_int_id, lora.lora_path)
        view = VllmRequest(request, self._manager, self._hash_tokens, self._lookahead)
        hints, decodes = hints_of(request), handoff.is_decoder(request)
        self.tracker.arrive(view, access, its_handoff, adapter, hints, bypass, decodes)

    def may_load(self, request: Any) -> bool:
        state, session = self.tracker.requests.get(request.request_id), self.tracker.session
        if state is not None and not state.may_start_load:
            return False
        long_enough = request.num_tokens >= session.geometry.chunk_tokens
        return session.usable and bool(long_enough or request.kv_transfer_params)

    def plan_load(self, request: Any, on_device: int) -> int | None:
        state = self.tracker.requests.get(request.request_id)
        if state is None:
            return 0
        self.weights.in_use(self._config.cache_config.enable_prefix_caching)
        state.request.fork = request.shared_prefix_boundary
        tokens = self.tracker.plan_load(state, on_device)
        if tokens is not None:
            self._checkpoints.stop_prefill(state, on_device + tokens)
        return tokens

    def order_load(self, request: Any, blocks: Any) -> None:
        state = self.tracker.requests[request.request_id]
        self.tracker.order_load(state, blocks.get_block_ids())

    def load_sources(self, request: Any, tokens: int) -> dict[Source, int]:
        plan = self.tracker.requests[request.request_id].load.plan
        assert plan is not None
        return plan.sources(plan.start + tokens)

    def schedule(self, output: Any) -> ConnectorMetadata:
        tracker, states = self.tracker, self.tracker.requests
        if output.num_scheduled_tokens:
            self.weights.in_use(self._config.cache_config.enable_prefix_caching)
        tracker.begin_step()
        if self._events:
            self._events.step_scheduled(output.total_num_scheduled_tokens)
        for request_id in output.preempted_req_ids or ():
            if request_id in states:
                tracker.preempt(states[request_id])
        saved = output.kv_connector_block_state.boundary_state_offloads
        prefills = []
        for request_id, scheduled in output.num_scheduled_tokens.items():
            state = states.get(request_id)
            if state is None:
                continue
            if state.phase is not Phase.RUNNING:
                self._start(state, output.has_sync_kv_loads)
            before = state.request.native.num_computed_tokens
            tracker.compute(state, before + scheduled, saved.get(request_id, ()))
            if before < state.request.prompt_tokens:
                self._checkpoints.stop_prefill(state, before + scheduled)
            known = range(before, min(before + scheduled, state.request.tokens))  # not drafts
            if len(known) > 1:
                prefills.append(known)
        decodes = len(output.num_scheduled_tokens) - len(prefills)
        loads, stores = tracker.end_step(Batch(prefills, decodes))
        # Data-parallel ranks may step together, so an idle one must not hold the others up.
        idle = tracker.is_idle and self._config.parallel_config.data_parallel_size == 1
        machines = tracker.session.machines
        orders = machines.take_orders() if machines else None
        return ConnectorMetadata(loads, stores, self._keep_partial_loads, idle, orders)

    def receive(self, output: Any) -> None:
        self.tracker.loads.ended(output.finished_recving or ())
        metadata: WorkerMetadata | None = output.kv_connector_worker_meta
        if metadata is None:
            return
        for report in metadata.reports:
            assert self.tracker.session.machines is not None
            self.tracker.session.machines.receive(report)
            self.tracker.session.poll()
        for job, workers in metadata.ended_stores.items():
            self.tracker.stores.reported(job, workers)
        # A hung load may yet write its blocks, so nobody else gets them until it has ended.
        self._blocks.hold(metadata.stuck_blocks)
        self._blocks.release(metadata.unstuck_blocks)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of its response."""
        state = self.tracker.requests.get(request.request_id)
        if state is None:
            return None
        phase = Phase.COMPLETED if request.status in _COMPLETED else Phase.ABORTED
        self.tracker.finish(state, phase, tokens_with_kv(request), self._stops.of(request))
        params = params_for_caller(state.hints, request)
        if state.handoff.role is HandoffRole.PREFILLER and phase is Phase.COMPLETED:
            params |= handoff.params_for_decoder(state)
        return params or None

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def _prepare_handoff(self, request: Any) -> Handoff:
        geometry = self.tracker.session.geometry
        end = request.num_prompt_tokens - max(1, self._lookahead)
        if geometry.has_rebuilt:  # the decoder can rebuild those groups only from a block's start
            end -= end % geometry.block_tokens
        its_handoff = handoff.of_request(request, end)
        if its_handoff.role is HandoffRole.PREFILLER and self._recurrent:
            # Recurrent state cannot be wound back, so the prefiller must stop where it hands over.
            left_to_decoder = request.num_prompt_tokens - end
            compat.shorten_prompt(request, left_to_decoder, self._hash_tokens, self._config)
        return its_handoff

    def _start(self, state: RequestState, unchecked_loads: bool) -> None:
        request = state.request.native
        cached, stats = request.num_computed_tokens, request.prefill_stats
        on_device = min(cached, stats.num_local_cached_tokens) if stats else cached
        if stats and state.phase is Phase.WAITING and state.load.status is LoadStatus.TRIED:
            # vLLM counted the load when it began, and it may have failed since.
            stats.set(request.num_prompt_tokens, on_device, cached - on_device)
        if unchecked_loads and cached:
            # Another connector's load in this very step may yet turn out to have failed.
            self.tracker.stop_storing(state)
        self.tracker.start(
            state, cached, on_device, self._replay_tokens if request.replay_start else 0
        )


def _hello(
    settings: Settings, vllm_config: Any, kv_cache_config: Any, manager: Any
) -> SchedulerHello:
    transfer = vllm_config.kv_transfer_config
    groups = support.groups_of(vllm_config, kv_cache_config, manager)
    return SchedulerHello(
        engine=engine_id(vllm_config),
        name=engine_name(vllm_config),
        is_unnamed=engine_name(vllm_config) != transfer.engine_id,
        model=str(vllm_config.model_config.served_model_name)[:512],
        role=transfer.kv_role,
        namespace=namespace.of_engine(
            vllm_config, settings.weights_id, _replay_tokens(kv_cache_config)
        ),
        groups=groups,
        shards=vllm_config.parallel_config.world_size,
    )


def _replay_tokens(kv_cache_config: Any) -> int:
    """The end of a hit that vLLM computes again, for windows that it does not cache."""
    return max(map(compat.replay_tokens, kv_cache_config.kv_cache_groups))
