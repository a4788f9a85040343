"""All that changes KV's bytes but is not in a request's tokens. Fields have readable names, so
that `kvtier status` can say in which of them two engines differ."""

from pathlib import Path
from typing import Any

import torch

from kvtier.engine.identity import weights
from kvtier.engine.identity.namespace import depends_on_max_length, readable, without_paths
from kvtier.engine.layout import Layout
from kvtier.protocol import GroupShard, WorkerHello, keys
from kvtier.sglang.compat import models
from kvtier.sglang.compat.engine import Engine

# With any other, the weights do not simply come from the model's files.
FILE_FORMATS = ("auto", "pt", "safetensors", "npcache", "gguf", "mistral", "fastsafetensors")
# Any other flag of the model, also one that a later SGLang adds, is taken to change KV.
_LEAVE_KV = (
    *("model_path", "load_format", "model_loader_extra_config", "trust_remote_code", "revision"),
    *("context_length", "download_dir", "model_checksum", "delete_ckpt", "decrypted_"),
    *("startup_weight", "custom_weight_loader", "weight_loader_", "weight_cache_"),
    *("remote_instance_", "modelexpress_", "engine_info_", "checkpoint_engine_"),
    *("dtype", "quantization_param_path", "json_model_override_args"),  # these have other fields
)
_OTHER_FLAGS = (
    *("mm_process_config", "image_processor_backend", "enable_precise_embedding_interpolation"),
    *("enable_deterministic_inference", "rl_on_policy_target", "engram_config"),
    *("kt_weight_path", "kt_method", "kt_num_gpu_experts"),
    *("enable_lora", "lora_target_modules", "experts_shared_outer_loras"),
)
_BACKENDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def weights_by_files(arguments: Any) -> tuple[str, int] | None:
    """Their name and their bytes, or None if they come from elsewhere."""
    given = models.flags_of(arguments)
    if given.load_format not in FILE_FORMATS or given.weight_cache_mode != "off":
        return None
    place = given.model_path, given.revision, given.download_dir
    return weights.of_model(given.model_path, *place), weights.size_of(weights.files_of(*place))


def namespace_of(arguments: Any, weights_name: str) -> dict[str, str]:
    given, model = models.flags_of(arguments), models.model_of(arguments)
    config = without_paths(model.hf_config.to_dict() | {"context_len": None})  # SGLang adds that
    scales = given.quantization_param_path
    of_model = models.model_flags(arguments)
    others = {name: value for name, value in of_model.items() if not name.startswith(_LEAVE_KV)}
    others |= {name: getattr(given, name) for name in _OTHER_FLAGS}
    fields = {
        "sglang": models.VERSION,
        "weights": weights_name,
        "model_config": config,
        "dtype": model.dtype,
        "quantization": [model.quantization, others.pop("quantization")],
        "cache_dtype": others.pop("kv_cache_dtype"),
        "kv_scales": scales and weights.identity([Path(scales)]),
        "tensor_parallel_size": [given.tp_size, given.attn_dp_size],
        "other_flags": {name: _ordered(value) for name, value in others.items() if value},
    }
    if depends_on_max_length(config):
        fields["max_model_len"] = model.context_len
    return {name: readable(value) for name, value in fields.items()}


def worker_hello(
    engine_id: str, rank: int, arguments: Any, engine: Engine, layout: Layout
) -> WorkerHello:
    given, groups = models.flags_of(arguments), []
    fields = {
        "page_size": engine.page_tokens,
        "pages": [
            [str(pool.native.dtype), pool.window, [size for *_, size in pool.tensors()]]
            for pool in engine.pools
        ],
        "backend": [getattr(given, name) for name in _BACKENDS],
        "hardware": _hardware(torch.device(engine.pools[0].native.device)),
    }
    texts = {name: readable(value) for name, value in fields.items()}
    for number, pool in enumerate(engine.pools):
        # Ranks that hold the same KV, as with MLA, get the same shard ids and so store it once.
        place = {"rank": 0 if pool.is_replicated else rank, "group": number}
        groups.append(GroupShard(keys.shard_id(place | texts), layout.block_bytes[number]))
    return WorkerHello(engine_id, rank, tuple(groups), texts)


def _ordered(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else value


def _hardware(device: torch.device) -> str:
    """AMD's GPUs differ among themselves in FP8."""
    if device.type == "cuda" and torch.version.hip:
        return f"rocm {torch.cuda.get_device_capability(device)}"
    return device.type
