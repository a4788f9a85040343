"""An engine's flags and its model, as far as they show before the weights are loaded."""

from typing import Any

import sglang
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.configs import model_config
from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
from sglang.srt.server_args import prepare_server_args

VERSION: str = sglang.__version__
parse_arguments, flags_of, model_of = prepare_server_args, resolving_view, model_config_of


def model_flags(arguments: Any) -> dict[str, object]:
    """Those of SGLang's group of flags for the model."""
    given = flags_of(arguments)
    return {name: getattr(given, name) for name in Model.__struct_fields__}


def unserved_kind(model: Any) -> str:
    config = model.hf_config
    if uses_ssm_state(model):
        return "models with recurrent state"
    tests = (model_config.is_deepseek_dsa, model_config.is_deepseek_v4)
    if any(test(config) for test in (*tests, model_config.is_minimax_sparse)):
        return "sparse or compressed attention"
    if model.is_encoder_decoder:
        return "encoder-decoder models"
    if model.is_hybrid_swa and not model.full_attention_layer_ids:
        return "models whose every layer has a window"
    return ""


def uses_mla(model: Any) -> bool:
    return bool(model.attention_arch == model_config.AttentionArch.MLA)
