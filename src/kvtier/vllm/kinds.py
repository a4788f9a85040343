"""Every kind of KV that vLLM has, and what kvtier does with it. What is not named here is refused.

`tests/vllm/test_kinds.py` holds these tables to each supported vLLM.
"""

import dataclasses
from typing import Any

from kvtier.errors import UserError
from kvtier.protocol.geometry import Group

WITHOUT_KVTIER = "Run this model without kvtier."
LOOKS_AHEAD = f"This model's KV depends on later tokens, so no prefix has its own. {WITHOUT_KVTIER}"
HAS_NO_KV = f"This model keeps no KV that a later request could use. {WITHOUT_KVTIER}"
HAS_GAPS = f"kvtier cannot restore reference sliding windows (R-SWA). {WITHOUT_KVTIER}"
HAS_SINKS = f"kvtier cannot restore learned sink tokens. {WITHOUT_KVTIER}"
IS_ON_THE_HOST = "kvtier cannot copy HiSparse's KV: take hisparse_config out of --attention-config."
SAVES_NO_STATE = (
    "vLLM saves no recurrent state with these flags, so kvtier could restore none. "
    "Add --enable-prefix-caching, and leave the Mamba cache mode at align."
)

# By exact name: a subclass keeps other blocks than its parent does.
MANAGERS = {
    "FullAttentionManager",
    "SlidingWindowManager",
    "DFlashSlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "MambaManager",
    "CircularBufferManager",
}
SPECS = {
    "AttentionSpec",
    "MLAAttentionSpec",
    "SelfAddressedMLASpec",
    "HiddenStateCacheSpec",
    "MambaSpec",
    # Until vLLM 0.34.
    "FullAttentionSpec",
    "SlidingWindowSpec",
    "SlidingWindowMLASpec",
    "ChunkedLocalAttentionSpec",
    "CircularBufferSpec",
}
REFUSED = {
    **dict.fromkeys(("RSWAManager", "RSWASpec"), HAS_GAPS),
    **dict.fromkeys(("SinkFullAttentionManager", "SinkFullAttentionSpec"), HAS_SINKS),
    **dict.fromkeys(("CrossAttentionManager", "CrossAttentionSpec"), HAS_NO_KV),
    "EncoderOnlyAttentionSpec": HAS_NO_KV,
    "HiSparseSourceManager": IS_ON_THE_HOST,
    **dict.fromkeys(("HiSparseHotManager", "HiSparseResidentManager"), IS_ON_THE_HOST),
    **dict.fromkeys(("HiSparseHotSpec", "HiSparseResidentSpec"), IS_ON_THE_HOST),
    **dict.fromkeys(("HiSparsePageSpec", "HiSparseHotPageSpec"), IS_ON_THE_HOST),
}

# The fields of the specs above, and of the managers' parameters.
_DECIDE_BYTES = {  # a spec's fields are all in the shard id
    *("block_size", "dcp_sharded", "block_stride_alignment", "alignment", "page_size_padded"),
    *("num_kv_heads", "head_size", "head_size_v", "num_head_slots", "kv_head_major_slots"),
    *("dtype", "kv_quant_mode", "cache_dtype_str", "model_version", "cache_role"),
    *("state_content_bytes", "tokens_per_state", "max_tp_shards", "tp_replicated"),
    *("shapes", "dtypes", "state_alignment", "mamba_type", "num_heads"),
}
_DECIDE_BLOCKS = {  # `group_of` asks the manager what they come to
    *("sliding_window", "extra_retained_tokens", "attention_chunk_size"),
    *("bounded_replay", "rebuilt_by_replay", "mamba_cache_mode", "enable_prefix_caching"),
}
_LEAVE_PREFIXES_ALONE = {  # scratch space, and how drafts are made
    *("topk_buffer_width", "is_index_group_leader", "is_draft", "non_causal_multi_token_decode"),
    *("num_speculative_blocks", "num_prefill_checkpoint_blocks", "prefill_checkpoint_alignment"),
    *("num_speculative_tokens", "max_in_flight_steps", "num_lookahead_tokens"),
}
FIELDS = _DECIDE_BYTES | _DECIDE_BLOCKS | _LEAVE_PREFIXES_ALONE
REFUSED_IF_SET = {"non_causal": LOOKS_AHEAD}

# From vLLM 0.35 only its layers show that a model is a prefix LM.
PREFIX_LM_ARCHITECTURES = {"HrmTextForCausalLM"}
PREFIX_LM_BACKEND = "EncoderOnlyAttention_"  # how its name begins

# Quantised KV that means the same on every NVIDIA GPU. Any other is keyed by the GPU's kind.
PORTABLE_QUANTISATION = {
    "FP8_PER_TENSOR",
    "FP8_PER_TOKEN_HEAD",
    "INT8_PER_TOKEN_HEAD",
    "INT4_PER_TOKEN_HEAD",
}


def check_spec(spec: Any) -> None:
    _check_class(spec, SPECS)
    check_fields(spec)


def check_fields(described: Any) -> None:
    """A field that kvtier does not know may bear on reuse, unless it is at its default."""
    for field in dataclasses.fields(described):
        if field.name not in FIELDS and getattr(described, field.name) != field.default:
            unknown = _unknown(f"{type(described).__qualname__}.{field.name}")
            raise UserError(REFUSED_IF_SET.get(field.name, unknown))


def group_of(manager: Any, cacheable: bool) -> Group:
    kind, block = _check_class(manager, MANAGERS), manager.block_size
    if not cacheable:
        return Group(block, rebuilt=True)
    if kind == "FullAttentionManager":
        return Group(block)
    if kind == "MambaManager":
        return Group(block, window=1, recurrent=True)
    if kind == "ChunkedLocalAttentionManager":
        return Group(block, window=manager.attention_chunk_size, tiled=True)
    if kind in ("SlidingWindowManager", "DFlashSlidingWindowManager"):
        far = 1 << 30
        return Group(block, window=max(1, far - manager.get_num_skipped_tokens(far)))
    raise UserError(_unknown(f"{kind} with prefix caching"))


def _check_class(value: Any, served: set[str]) -> str:
    name = type(value).__name__
    if name not in served:
        raise UserError(REFUSED.get(name, _unknown(name)))
    return name


def _unknown(what: str) -> str:
    return f"kvtier does not know vLLM's {what}, so it could restore wrong KV. {WITHOUT_KVTIER}"
