"""What differs between the vLLM releases that kvtier supports, and what vLLM has no hook for."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1 import kv_cache_interface
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, to_event_extra_keys

from kvtier.engine.frames import locals_of

# From 0.35, a spec has only the layout. Which blocks are kept is in its manager's config.
HAS_MANAGER_CONFIGS = hasattr(kv_cache_interface, "ManagerConfig")


def params_of(request: Any) -> dict[str, Any]:
    params: dict[str, Any] = request.kv_transfer_params or {}
    return params


def must_compute_all(request: Any) -> bool:
    """Prompt log-probabilities and pooling need every token's output, which KV does not hold."""
    if hasattr(request, "skip_reading_external_kv"):  # from 0.35
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def tokens_on_device(manager: Any, request: Any) -> int:
    """The device's own hit, without the side effects of `get_computed_blocks`."""
    if hasattr(manager, "get_num_cached_tokens"):  # from 0.35
        return int(manager.get_num_cached_tokens(request))
    if not manager.prefix_cache_lookup_enabled(request):
        return 0
    longest = request.num_tokens - 1
    return int(manager.coordinator.find_longest_cache_hit(request.block_hashes, longest)[1])


def evict_first(pool: Any, blocks: list[Any]) -> None:
    if hasattr(pool, "deprioritize_blocks"):  # from 0.35
        pool.deprioritize_blocks(blocks)
        return
    free = [block for block in blocks if not block.ref_cnt]
    for block in free:
        pool.free_block_queue.remove(block)
    pool.free_block_queue.prepend_n(free)


def hash_inputs(pool: Any, request: Any, starts: range) -> dict[str, Any]:
    """The fields of a `BlockStored` for what these blocks' hashes cover beside their tokens."""
    # From 0.35, a hash can cover the tokens that a draft model looks ahead to, and their media.
    looks_ahead = hasattr(pool, "generate_event_extra_keys")
    keys_of = pool.generate_event_extra_keys if looks_ahead else generate_block_hash_extra_keys
    extra_keys, media = [], 0
    for start in starts:
        keys, media = keys_of(request, start, start + starts.step, media)
        extra_keys.append(keys)
    fields = {"extra_keys": to_event_extra_keys(extra_keys)}
    if looks_ahead and pool.num_hash_lookahead_tokens:
        ahead = [pool.get_lookahead_token_ids(request, start + starts.step) for start in starts]
        fields["lookahead_token_ids"] = ahead
    return fields


def layer_specs(group: Any) -> dict[str, Any]:
    if HAS_MANAGER_CONFIGS:
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    if isinstance(spec, kv_cache_interface.UniformTypeKVCacheSpecs):
        return {name: spec.kv_cache_specs[name] for name in group.layer_names}
    return dict.fromkeys(group.layer_names, spec)


def replay_tokens(group: Any) -> int:
    return int((group if HAS_MANAGER_CONFIGS else group.kv_cache_spec).prefix_replay_tokens)


def saves_recurrent_state(cache_config: Any) -> bool:
    aligns = HAS_MANAGER_CONFIGS or cache_config.mamba_cache_mode == "align"
    return bool(cache_config.enable_prefix_caching and aligns)


def shorten_prompt(request: Any, by: int, hash_tokens: int, vllm_config: Any) -> None:
    del request.prompt_token_ids[-by:]
    del request._all_token_ids[-by:]
    request.num_prompt_tokens -= by
    request.max_tokens = 1
    if hasattr(request, "truncate_block_hashes"):  # from 0.35
        request.truncate_block_hashes(hash_tokens, vllm_config.num_hash_lookahead_tokens)
    else:
        del request.block_hashes[request.num_tokens // hash_tokens :]


def after(owner: Any, method: str, callback: Callable[[Any], None]) -> None:
    """Has each result of this object's method passed to the callback too."""
    call = getattr(owner, method)

    @functools.wraps(call)
    def call_and_tell(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        callback(result)
        return result

    setattr(owner, method, call_and_tell)


def enclosing_config() -> Any:
    """The transfer config of the MultiConnector that is building us now, or None.

    Its children get only their own part, but the policy for failed loads is read from the whole.
    """
    building = locals_of(MultiConnector.__init__)
    return building["vllm_config"].kv_transfer_config if building else None


def enclosing_core() -> Any:
    """The engine core that is building us now, or None. Only it can reach the workers."""
    from vllm.v1.engine.core import EngineCore

    return locals_of(EngineCore.__init__).get("self")


def is_clearing_for_a_pause() -> bool:
    """Whether vLLM itself is resetting the caches now, as it does to sleep or pause."""
    from vllm.v1.engine.core import EngineCore

    return bool(locals_of(EngineCore._reset_caches))
