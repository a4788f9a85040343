"""Has vLLM keep the windows and recurrent state that kvtier needs. By itself it keeps fewer."""

from collections.abc import Sequence
from typing import Any

from kvtier.engine.scheduler.checkpoints import Checkpoints
from kvtier.engine.scheduler.state import Access, Phase, RequestState
from kvtier.engine.scheduler.tracker import RequestTracker
from kvtier.errors import UserError
from kvtier.protocol.geometry import Group
from kvtier.vllm.scheduler.request import tokens_with_kv


class CheckpointHooks:
    def __init__(
        self,
        tracker: RequestTracker,
        manager: Any,
        groups: Sequence[Group],
        cache_config: Any,
        stops_at_end: bool,
    ) -> None:
        """`stops_at_end`: vLLM saves state at a prompt's last block without being told to."""
        self._tracker = tracker
        self._cache_config = cache_config
        self._stops_at_end = stops_at_end
        self._state_tokens = max((g.block_tokens for g in groups if g.recurrent), default=0)
        for each, group in zip(manager.coordinator.single_type_managers, groups, strict=True):
            if group.window is not None:
                self._extend(each, group)

    def stop_prefill(self, state: RequestState, computed: int) -> None:
        """State exists only where a step ends, and vLLM ends one at this boundary."""
        request = state.request
        if not self._state_tokens:
            return
        stops = self._states(state) | {request.fork}
        size = self._tracker.session.geometry.chunk_tokens
        if self._cache_config.block_size < self._state_tokens:
            # vLLM aligns steps to those smaller blocks, as on a CPU. A step from within a state's
            # block and past its end would leave the earlier state there, under the end's hash.
            stops.add(computed + -computed % self._state_tokens)
        elif self._stops_at_end:
            stops -= {(request.prompt_tokens - 1) // size * size} - {request.fork}
        later = [stop for stop in stops if stop > computed]
        request.native.shared_prefix_boundary = min(later, default=request.fork)

    def store_before_freeing(self, coordinator: Any) -> None:
        """Accepted drafts leap past a chunk's end, and vLLM at once frees what they leave."""
        remove_skipped_blocks, tracker = coordinator.remove_skipped_blocks, self._tracker

        def after_storing(request_id: str, *more: Any, **named: Any) -> None:
            state = tracker.requests.get(request_id)
            if state is not None and state.phase is Phase.RUNNING:
                computed = tokens_with_kv(state.request.native) or 0
                if computed // tracker.session.geometry.chunk_tokens > state.store.windows_to:
                    tracker.compute(state, computed)
            remove_skipped_blocks(request_id, *more, **named)

        coordinator.remove_skipped_blocks = after_storing

    def _states(self, state: RequestState) -> set[int]:
        if not state.may(Access.STORE):
            return set()
        geometry = self._tracker.session.geometry
        return {each * geometry.chunk_tokens for each in Checkpoints(state, geometry).in_prompt}

    def _boundaries(self, state: RequestState, group: Group, tokens: int) -> list[int]:
        """A load's end is among them, or each request with its prefix would load its own copy."""
        plan = state.load.plan
        boundaries = [plan.end] if plan else []
        if group.recurrent:
            boundaries += [*self._states(state), state.request.fork]
            size = self._tracker.session.geometry.chunk_tokens
            if tokens // size * size > state.request.prompt_tokens and state.may(Access.STORE):
                boundaries.append(tokens // size * size)
        return boundaries

    def _extend(self, manager: Any, group: Group) -> None:
        cache_blocks = manager.cache_blocks

        def with_ours(
            request: Any, tokens: int, *, replay_boundaries: Sequence[int], **more: Any
        ) -> None:
            state = self._tracker.requests.get(request.request_id)
            ours = self._boundaries(state, group, tokens) if state else []
            cache_blocks(request, tokens, replay_boundaries=[*replay_boundaries, *ours], **more)

        manager.cache_blocks = with_ours


def widen_draft_windows(vllm_config: Any, kv_cache_config: Any, manager: Any) -> None:
    """From 0.35, a DFlash draft's window has blocks only for the last tokens of a prefill step.

    A hit that ends earlier needs earlier ones, so it gets them as any other window does.
    """
    managers = manager.coordinator.single_type_managers
    drafts = [each for each in managers if type(each).__name__ == "DFlashSlidingWindowManager"]
    if not drafts:
        return
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    longest = vllm_config.model_config.max_model_len
    in_flight = vllm_config.max_in_flight_tokens + vllm_config.num_lookahead_tokens
    groups = kv_cache_config.kv_cache_groups
    needed = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
    for draft in drafts:
        most = SlidingWindowManager.max_admission_blocks(
            draft.manager_config, draft.block_size, in_flight, longest
        )
        needed += most - draft.max_admission_blocks_per_request
        draft.tail_tokens, draft.max_admission_blocks_per_request = longest + in_flight, most
    if needed >= kv_cache_config.num_blocks:
        raise UserError(
            "The device has no room for the draft's KV that kvtier stores of the longest prompt: "
            "lower --max-model-len or --max-num-batched-tokens"
        )
