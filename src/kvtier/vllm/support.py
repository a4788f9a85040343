"""Which engines and requests kvtier can serve exactly. Other engines are refused at start."""

from typing import Any

from vllm.distributed import parallel_state

from kvtier.errors import UserError
from kvtier.protocol.geometry import Group
from kvtier.vllm import compat

_SPANS_MACHINES = (
    "kvtier cannot serve one engine that spans machines, because all its ranks map one pool. "
    "Keep each engine on one machine, and share between machines with --remote."
)


def check_engine(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    if parallel.nnodes_within_dp > 1:
        raise UserError(_SPANS_MACHINES)
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise UserError("kvtier does not support context parallelism: use tensor parallelism")
    if parallel.distributed_executor_backend == "external_launcher":
        raise UserError("kvtier needs one scheduler for all ranks: do not use external_launcher")
    if parallel.enable_elastic_ep:
        raise UserError("kvtier's copies could break graph capture: drop --enable-elastic-ep")
    if vllm_config.aux_output_config.enabled:
        raise UserError("kvtier keeps no expert routing: drop --enable-return-routed-experts")


def check_placement(vllm_config: Any) -> None:
    """Only the workers know where Ray has put them. All of them must call this."""
    if vllm_config.parallel_config.distributed_executor_backend == "ray":
        for ranks in (parallel_state.get_tp_group(), parallel_state.get_pp_group()):
            if not all(parallel_state.in_the_same_node_as(ranks.cpu_group)):
                raise UserError(_SPANS_MACHINES)


def is_cacheable(vllm_config: Any, request: Any) -> bool:
    """False if the request has no use for KV, or if its block hashes do not decide its KV."""
    if compat.must_compute_all(request) or request.resumable:  # a stream rewrites its tokens
        return False
    if not request.mm_features:
        # A client can shift every position with this, as if after media that we cannot see.
        return not (request.kv_transfer_params or {}).get("mrope_position_delta")
    # With both of these off, vLLM numbers media instead of hashing them.
    multimodal = vllm_config.model_config.multimodal_config
    keeps_media = multimodal and multimodal.mm_processor_cache_gb
    return bool(vllm_config.cache_config.enable_prefix_caching or keeps_media)


def groups_of(vllm_config: Any, kv_cache_config: Any, manager: Any) -> tuple[Group, ...]:
    managers = manager.coordinator.single_type_managers
    if not managers:
        raise UserError("This model keeps no KV for kvtier to cache: run it without the connector")
    specs = [s for g in kv_cache_config.kv_cache_groups for s in compat.layer_specs(g).values()]
    if any(getattr(spec, "non_causal", False) for spec in specs):
        raise UserError("This model's KV depends on later tokens: run it without the connector")
    cacheable = set(kv_cache_config.prefix_cacheable_group_ids)
    cacheable -= set(kv_cache_config.host_group_ids)
    return tuple(_group(vllm_config, each, n in cacheable) for n, each in enumerate(managers))


def _group(vllm_config: Any, manager: Any, cacheable: bool) -> Group:
    kind = type(manager).__name__  # a subclass keeps other blocks than its parent does
    if kind == "MambaManager" and not compat.saves_recurrent_state(vllm_config.cache_config):
        raise UserError(
            "vLLM saves no recurrent state with these flags, so kvtier could restore none. "
            "Add --enable-prefix-caching, and leave the Mamba cache mode at align."
        )
    if kind == "MambaManager" and cacheable:
        return Group(manager.block_size, window=1, recurrent=True)
    if kind == "FullAttentionManager" and cacheable:
        return Group(manager.block_size)
    if kind == "SlidingWindowManager" and cacheable:
        far = 1 << 30
        return Group(manager.block_size, window=max(1, far - manager.get_num_skipped_tokens(far)))
    raise UserError(
        f"kvtier cannot restore this model's KV of the kind {kind.removesuffix('Manager')}. "
        "Try --disable-hybrid-kv-cache-manager, or run the model without the connector."
    )
