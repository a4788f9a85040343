"""Which engines and requests kvtier can serve exactly. Other engines are refused at start."""

from typing import Any

from kvtier.errors import UserError
from kvtier.protocol import Bypass
from kvtier.settings import set_up
from kvtier.sglang import flags
from kvtier.sglang.compat import models, names, requests

_UNDRAFTED = (None, "NGRAM")  # these have no KV but the model's own
_PLAIN_KV = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")


def check_flags(arguments: Any) -> None:
    names.check_names()
    given = models.flags_of(arguments)
    if not given.enable_unified_cache_external_linker:
        raise UserError(f"add {flags.ENABLE_FLAG}, or SGLang would not use the linker")
    if given.unified_cache_external_linker_backend != "dynamic":
        raise UserError(f"set {flags.BACKEND_FLAG} dynamic, or SGLang would use another linker")
    flags.check_config(given.unified_cache_external_linker_config)
    set_up(keys=given.unified_cache_external_linker_config.get("linker_extra_config", {}))
    for flag, why in flags.REFUSED.items():
        if getattr(given, flags.field_of(flag)):
            raise flags.refuse(flag, why)
    _check_parallelism(given)
    if given.disaggregation_mode == "decode":
        raise UserError(
            "an SGLang decoder loads from no linker: give kvtier to the prefiller alone"
        )
    algorithm = given.speculative_algorithm
    if (algorithm and algorithm.upper()) not in _UNDRAFTED:
        raise flags.refuse("--speculative-algorithm", "kvtier stores no draft's KV. NGRAM has none")
    if given.kv_cache_dtype not in _PLAIN_KV:
        raise UserError(
            f"kvtier does not copy the scales of --kv-cache-dtype {given.kv_cache_dtype}: "
            "use auto or an FP8 type"
        )


def _check_parallelism(given: Any) -> None:
    for flag in ("--pp-size", "--dcp-size", "--attn-cp-size"):
        if getattr(given, flags.field_of(flag)) > 1:
            raise flags.refuse(flag, "SGLang's linker prefetches only under tensor parallelism")
    if given.nnodes > 1 and (given.tp_size // given.nnodes) % (given.tp_size // given.attn_dp_size):
        raise UserError(
            "kvtier needs the ranks of one SGLang scheduler on one machine: "
            "set --attn-dp-size to a multiple of --nnodes"
        )


def check_engine(arguments: Any) -> None:
    """All that the flags and the model's config show, once SGLang has resolved them."""
    model = models.model_of(arguments)
    if kind := models.unserved_kind(model):
        raise UserError(f"kvtier does not serve {kind} on SGLang: see docs/models.md")
    check_flags(arguments)  # the model may have set some
    if models.flags_of(arguments).page_size < flags.LEAST_PAGE_TOKENS:
        raise UserError(
            f"pages of under {flags.LEAST_PAGE_TOKENS} tokens are slow to copy: "
            f"add {flags.PAGE_FLAG} {flags.PAGE_TOKENS}"
        )


def bypass_of(request: Any, page_tokens: int) -> Bypass:
    if not requests.is_decided_by_key(request):
        return "not cacheable"
    limit = requests.most_cached(request)
    is_limited = limit < len(request.full_untruncated_fill_ids) - 1
    return "needs every token" if is_limited and limit < page_tokens else ""
