"""For `kvtier doctor`: an engine's checks and the size of its KV, from its flags and its config."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtier.protocol.geometry import Group
from kvtier.sglang import support
from kvtier.sglang.compat import models


class Description(NamedTuple):
    model: str
    max_tokens: int
    groups: list[tuple[Group, int]]  # with the bytes of a block on all ranks


def describe(words: Sequence[str]) -> Description:
    """`words` are the flags of `sglang.launch_server`."""
    arguments = models.parse_arguments(list(words))
    support.check_flags(arguments)
    arguments.resolve_once()
    support.check_engine(arguments)
    given, model = models.flags_of(arguments), models.model_of(arguments)
    return Description(str(given.served_model_name), model.context_len, _groups(given, model))


def _groups(given: Any, model: Any) -> list[tuple[Group, int]]:
    page, ranks = given.page_size, given.tp_size // given.attn_dp_size
    item = {"auto": model.dtype.itemsize, "bf16": 2, "bfloat16": 2}.get(given.kv_cache_dtype, 1)
    if models.uses_mla(model):
        full = windowed = model.kv_lora_rank + model.qk_rope_head_dim
    else:
        full = ranks * model.get_num_kv_heads(ranks) * (model.head_dim + model.v_head_dim)
        windowed = ranks * model.get_swa_num_kv_heads(ranks)
        windowed *= model.swa_head_dim + model.swa_v_head_dim
    if not model.is_hybrid_swa:
        return [(Group(page), page * item * full * model.num_attention_layers)]
    window = math.ceil((model.attention_chunk_size or model.sliding_window_size) / page) * page
    full *= page * item * len(model.full_attention_layer_ids)
    windowed *= page * item * len(model.swa_attention_layer_ids)
    return [(Group(page), full), (Group(page, window, trimmed=True), windowed)]
