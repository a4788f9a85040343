"""Which engines and requests kvtier can serve exactly. Other engines are refused at start."""

import os
from typing import Any

from kvtier.errors import UserError
from kvtier.protocol import Bypass
from kvtier.protocol.geometry import Group
from kvtier.vllm import compat, kinds

_SCATTERED_LAYOUTS = ("LHBNC", "BHLNC")  # a block's heads lie apart


def check_engine(vllm_config: Any) -> None:
    """All that the config shows, so it can be called before the weights are loaded."""
    _check_parallelism(vllm_config.parallel_config)
    _check_model(vllm_config)
    if vllm_config.aux_output_config.enabled:
        raise UserError("kvtier keeps no expert routing: drop --enable-return-routed-experts")
    if vllm_config.attention_config.hisparse_config is not None:
        raise UserError(kinds.IS_ON_THE_HOST)
    layout = os.environ.get("VLLM_KV_CACHE_LAYOUT")
    heads = vllm_config.model_config.get_num_kv_heads(vllm_config.parallel_config)
    if layout in _SCATTERED_LAYOUTS and heads > 1:
        raise UserError(f"kvtier cannot copy KV laid out as {layout}: unset VLLM_KV_CACHE_LAYOUT")


def _check_parallelism(parallel: Any) -> None:
    if parallel.prefill_context_parallel_size > 1:
        raise UserError(
            "kvtier does not support prefill context parallelism: "
            "drop --prefill-context-parallel-size, and raise --tensor-parallel-size instead"
        )
    if parallel.distributed_executor_backend == "external_launcher":
        raise UserError(
            "kvtier needs one scheduler for all ranks: use --distributed-executor-backend mp"
        )
    if parallel.enable_elastic_ep:
        raise UserError("kvtier's copies could break graph capture: drop --enable-elastic-ep")


def _check_model(vllm_config: Any) -> None:
    model = vllm_config.model_config
    if model.architecture in kinds.PREFIX_LM_ARCHITECTURES:
        raise UserError(kinds.LOOKS_AHEAD)
    if model.attn_type in ("encoder", "encoder_only", "encoder_decoder"):
        raise UserError(kinds.HAS_NO_KV)
    if model.rswa_window is not None:
        raise UserError(kinds.HAS_GAPS)
    if model.hf_text_config.to_dict().get("param_sink_number"):
        raise UserError(kinds.HAS_SINKS)
    is_recurrent = model.is_hybrid or model.is_attention_free
    if is_recurrent and not compat.saves_recurrent_state(vllm_config.cache_config):
        raise UserError(kinds.SAVES_NO_STATE)


def bypass_of(vllm_config: Any, request: Any) -> Bypass:
    if compat.must_compute_all(request):
        return "needs every token"
    return "" if _is_cacheable(vllm_config, request) else "not cacheable"


def _is_cacheable(vllm_config: Any, request: Any) -> bool:
    """Whether its block hashes decide its KV."""
    if request.resumable:  # a stream rewrites its tokens
        return False
    if not request.mm_features:
        # A client can shift every position with this, as if after media that we cannot see.
        return not compat.params_of(request).get("mrope_position_delta")
    # With both of these off, vLLM numbers media instead of hashing them.
    multimodal = vllm_config.model_config.multimodal_config
    keeps_media = multimodal and multimodal.mm_processor_cache_gb
    return bool(vllm_config.cache_config.enable_prefix_caching or keeps_media)


def check_groups(kv_cache_config: Any) -> None:
    """What only the loaded model shows. A pipeline stage sees its own layers alone."""
    for group in kv_cache_config.kv_cache_groups:
        for spec in compat.layer_specs(group).values():
            kinds.check_spec(spec)
        if compat.HAS_MANAGER_CONFIGS:
            name = group.manager_cls.__name__
            if name in kinds.REFUSED:
                raise UserError(kinds.REFUSED[name])
            kinds.check_fields(group.manager_config.params)
        if group.host_resident or not group.enable_kv_transfer:
            raise UserError(kinds.IS_ON_THE_HOST)


def groups_of(vllm_config: Any, kv_cache_config: Any, manager: Any) -> tuple[Group, ...]:
    """One for each of vLLM's groups."""
    check_groups(kv_cache_config)
    cacheable = kv_cache_config.prefix_cacheable_group_ids
    if not cacheable:
        raise UserError(kinds.HAS_NO_KV)
    managers = manager.coordinator.single_type_managers
    groups = tuple(kinds.group_of(each, n in cacheable) for n, each in enumerate(managers))
    is_recurrent = any(group.recurrent for group in groups)
    if is_recurrent and not compat.saves_recurrent_state(vllm_config.cache_config):
        raise UserError(kinds.SAVES_NO_STATE)
    return groups
