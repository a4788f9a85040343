"""All that changes KV's bytes but is not in vLLM's block hashes. Fields have readable names, so
that `kvtier status` can say in which of them two engines differ."""

import os
from typing import Any

import vllm

from kvtier.engine.identity import weights
from kvtier.engine.identity.namespace import (
    depends_on_max_length,
    new_epoch,
    readable,
    without_paths,
)

_MULTIMODAL = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)
_CACHE = ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "kv_sharing_fast_prefill")


def of_engine(vllm_config: Any, weights_id: str | None, replay: int) -> dict[str, str]:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    parallel, multimodal = vllm_config.parallel_config, model.multimodal_config
    fields = {
        "vllm": vllm.__version__,
        "weights": weights_id or _weights(model, vllm_config.load_config),
        "model_config": _architecture(model),
        "dtype": model.dtype,
        "quantization": [model.quantization, model.quantization_config],
        "sliding_window": model.get_sliding_window(),
        "hash_algorithm": cache.prefix_caching_hash_algo,
        "hash_seed": _hash_seed(cache.prefix_caching_hash_algo),
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
        "multimodal": multimodal and [getattr(multimodal, name) for name in _MULTIMODAL],
        "draft_model": _draft(vllm_config, weights_id),
    } | {name: getattr(cache, name) for name in _CACHE}
    if depends_on_max_length(_architecture(model)):
        fields["max_model_len"] = model.max_model_len
    lora = vllm_config.lora_config
    if lora:
        fields["lora"] = [lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora]
    if replay:
        fields["window_replay"] = replay  # what follows a replayed window may differ a little
    return {name: readable(value) for name, value in fields.items()}


def size_of_files(vllm_config: Any, weights_id: str | None) -> int | None:
    """None unless the model's own files are all that names its weights."""
    model, load = vllm_config.model_config, vllm_config.load_config
    if weights_id or load.load_format == "dummy" or vllm_config.speculative_config:
        return None
    source = model.model_weights or model.model
    return weights.size_of(weights.files_of(source, model.revision, load.download_dir))


def _hash_seed(algorithm: str) -> str:
    """Without PYTHONHASHSEED, vLLM seeds xxhash anew in each process."""
    unseeded = f"random {new_epoch()}" if algorithm.startswith("xxhash") else "default"
    return os.environ.get("PYTHONHASHSEED", unseeded)


def _architecture(model: Any) -> Any:
    return without_paths(model.hf_config.to_dict())


def _draft(vllm_config: Any, weights_id: str | None) -> object:
    """A draft model's layers have KV in the same blocks. N-gram drafting has none."""
    speculation = vllm_config.speculative_config
    draft = speculation and speculation.draft_model_config
    if draft is None or speculation.method.startswith(("ngram", "suffix")):
        return None
    lookahead = vllm_config.num_prefill_lookahead_tokens
    identity = weights_id or _weights(draft, vllm_config.load_config)
    return [speculation.method, lookahead, identity, _architecture(draft)]


def _weights(model: Any, load: Any) -> str:
    if load.load_format == "dummy":
        return f"dummy, seed {model.seed}"
    source = model.model_weights or model.model
    return weights.of_model(model.model, source, model.revision, load.download_dir)
