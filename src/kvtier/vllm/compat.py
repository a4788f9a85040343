"""What differs between the vLLM releases that kvtier supports, and what vLLM has no hook for."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector


def must_compute_all(request: Any) -> bool:
    """Prompt log-probabilities and pooling need every token's output, which KV does not hold."""
    name = "skip_reading_external_kv"  # from 0.35
    return bool(getattr(request, name if hasattr(request, name) else "skip_reading_prefix_cache"))


def tokens_on_device(manager: Any, request: Any) -> int:
    """The device's own hit, without the side effects of `get_computed_blocks`."""
    if hasattr(manager, "get_num_cached_tokens"):  # from 0.35
        return int(manager.get_num_cached_tokens(request))
    if not manager.prefix_cache_lookup_enabled(request):
        return 0
    longest = request.num_tokens - 1
    return int(manager.coordinator.find_longest_cache_hit(request.block_hashes, longest)[1])


def keep_windows_at(request: Any, end: int) -> None:
    """vLLM caches windows and recurrent state only where a prompt ends or prompts part.

    Without this, the next request with the same prefix would find none, and load its own copy.
    """
    request.shared_prefix_boundary = max(request.shared_prefix_boundary, end)


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):  # from 0.35
        return dict(group.kv_cache_specs)
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


def saves_recurrent_state(cache_config: Any) -> bool:
    mode = getattr(cache_config, "mamba_cache_mode", "align")  # until 0.34
    return bool(cache_config.enable_prefix_caching and mode == "align")


def shorten_prompt(request: Any, by: int, hash_tokens: int, vllm_config: Any) -> None:
    del request.prompt_token_ids[-by:]
    del request._all_token_ids[-by:]
    request.num_prompt_tokens -= by
    request.max_tokens = 1
    if hasattr(request, "truncate_block_hashes"):  # from 0.35
        request.truncate_block_hashes(hash_tokens, vllm_config.num_hash_lookahead_tokens)
    else:
        del request.block_hashes[request.num_tokens // hash_tokens :]


def on_device_reset(manager: Any, callback: Callable[[], None]) -> None:
    """Connectors hear of a reset of the device's prefix cache only if it is meant for them too."""
    reset = manager.reset_prefix_cache

    def reset_and_tell() -> Any:
        callback()
        return reset()

    manager.reset_prefix_cache = reset_and_tell


def enclosing_config() -> Any:
    """The transfer config of the MultiConnector that is building us now, or None.

    Its children get only their own part, but the policy for failed loads is read from the whole.
    """
    config, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code is MultiConnector.__init__.__code__:
            config = frame.f_locals["vllm_config"].kv_transfer_config
        frame = frame.f_back
    return config
