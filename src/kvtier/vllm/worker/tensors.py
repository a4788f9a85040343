"""Describes a worker's KV tensors: where their blocks are, and what decides their bytes."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import AttentionSpec

from kvtier.engine.identity.namespace import readable
from kvtier.engine.layout import Layout, Pages
from kvtier.errors import UserError
from kvtier.protocol import GroupShard, WorkerHello, keys
from kvtier.vllm import compat, kinds
from kvtier.vllm.machines import shard_of


def layout_of(kv_cache_config: Any, kv_caches: dict[str, torch.Tensor]) -> Layout:
    blocks = kv_cache_config.num_blocks

    def pages(name: str, spec: Any) -> list[Pages]:
        view = kv_caches.get(name)
        if not (spec.has_layer_views and isinstance(view, torch.Tensor) and view.dim() == 4):
            raise UserError(
                f"kvtier does not know how the KV of {name} is laid out. "
                "Choose another attention backend, or run the model without the connector."
            )
        return Pages.runs_of(
            view.data_ptr(), view.shape, view.stride(), view.element_size(), blocks
        )

    groups = _stored_layers(kv_cache_config)
    return Layout([[p for layer in g.items() for p in pages(*layer)] for g in groups], blocks)


def hello_of(
    engine: str,
    vllm_config: Any,
    kv_cache_config: Any,
    kv_caches: dict[str, torch.Tensor],
    layout: Layout,
) -> WorkerHello:
    parallel = vllm_config.parallel_config
    shard = shard_of(parallel)
    stage, rank = divmod(shard, parallel.tensor_parallel_size)
    layers = vllm_config.compilation_config.static_forward_context
    # Ranks that hold the same KV, as with MLA, get the same shard ids and so store it once.
    place = {"stage": stage, "rank": rank // kv_cache_config.kv_tp_replicas}
    groups: list[GroupShard] = []
    shown: dict[str, str] = {}
    for number, specs in enumerate(_stored_layers(kv_cache_config)):
        views = [kv_caches[name] for name in specs]
        fields = {
            "layers": [[name, repr(spec)] for name, spec in specs.items()],
            "pages": [[str(view.dtype), view.shape[1:], view.stride()[1:]] for view in views],
            "backend": sorted({_backend(layers.get(name)) for name in specs}),
            "state_layout": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT", ""),
            "kv_scales": [_scales(layers.get(name)) for name in specs],
            "hardware": sorted({_hardware(view.device) for view in views}),
        }
        # These are left out where they do not apply, as format 1 has keys without them.
        if views and (gpu := _gpu_kind(views[0].device, specs.values())):
            fields["gpu"] = gpu
        if parallel.decode_context_parallel_size > 1:
            fields["context_parallel"] = [
                parallel.decode_context_parallel_size,
                parallel.cp_kv_cache_interleave_size,
            ]
        texts = {name: readable(value) for name, value in fields.items()}
        shard_id = keys.shard_id(place | texts | {"group": number})
        groups.append(GroupShard(shard_id, layout.block_bytes[number]))
        for name, text in texts.items():
            shown[name] = readable(f"{shown[name]} {text}") if name in shown else text
    return WorkerHello(engine, shard, tuple(groups), shown)


def _stored_layers(kv_cache_config: Any) -> list[dict[str, Any]]:
    """Each group's specs by layer. A group that vLLM rebuilds after a hit has none."""
    cacheable = kv_cache_config.prefix_cacheable_group_ids
    groups = enumerate(kv_cache_config.kv_cache_groups)
    return [compat.layer_specs(group) if number in cacheable else {} for number, group in groups]


def _backend(layer: Any) -> str:
    name: str = "" if layer is None else layer.get_attn_backend().__name__
    if name.startswith(kinds.PREFIX_LM_BACKEND):
        raise UserError(kinds.LOOKS_AHEAD)
    return name


def _scales(layer: Any) -> list[object]:
    """vLLM's own layers must have them. Some models' layers have them too."""
    if isinstance(layer, Attention | MLAAttention) or hasattr(layer, "_k_scale_float"):
        return [layer._k_scale_float, layer._v_scale_float]
    return [None, None]


def _gpu_kind(device: torch.device, specs: Iterable[Any]) -> str | None:
    """Where it decides the bytes: kernels for NVFP4 differ in their layouts, and AMD's in FP8."""
    modes = {spec.kv_quant_mode.name for spec in specs if isinstance(spec, AttentionSpec)}
    modes.discard("NONE")
    if device.type != "cuda" or not modes:
        return None
    if not torch.version.hip and modes <= kinds.PORTABLE_QUANTISATION:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"compute capability {major}.{minor}"


def _hardware(device: torch.device) -> str:
    """The CPU backend packs a page for the instruction set that it finds."""
    if device.type != "cpu":
        return "rocm" if torch.version.hip else device.type
    return f"{torch.backends.cpu.get_cpu_capability()}, AMX {torch.cpu._is_amx_tile_supported()}"
