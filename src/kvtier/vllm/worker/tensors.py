"""Describes a worker's KV tensors: where their blocks are, and what decides their bytes."""

import os
from typing import Any

import torch

from kvtier.engine.identity.namespace import readable
from kvtier.engine.layout import Layout, Pages
from kvtier.errors import UserError
from kvtier.protocol import GroupShard, WorkerHello, keys
from kvtier.vllm import compat
from kvtier.vllm.metadata import engine_id


def layout_of(kv_cache_config: Any, kv_caches: dict[str, torch.Tensor]) -> Layout:
    blocks = kv_cache_config.num_blocks

    def pages(name: str, spec: Any) -> Pages:
        view = kv_caches.get(name)
        if not (spec.has_layer_views and isinstance(view, torch.Tensor) and view.dim() == 4):
            raise UserError(
                f"kvtier does not know how the KV of {name} is laid out. "
                "Choose another attention backend, or run the model without the connector."
            )
        return Pages.of(view.data_ptr(), view.shape, view.stride(), view.element_size(), blocks)

    groups = map(compat.layer_specs, kv_cache_config.kv_cache_groups)
    return Layout([[pages(*layer) for layer in group.items()] for group in groups], blocks)


def hello_of(
    vllm_config: Any, kv_cache_config: Any, kv_caches: dict[str, torch.Tensor], layout: Layout
) -> WorkerHello:
    parallel = vllm_config.parallel_config
    shard = parallel.rank % parallel.world_size
    stage, rank = divmod(shard, parallel.tensor_parallel_size)
    layers = vllm_config.compilation_config.static_forward_context
    # Ranks that hold the same KV, as with MLA, get the same shard ids and so store it once.
    place = {"stage": stage, "rank": rank // kv_cache_config.kv_tp_replicas}
    groups: list[GroupShard] = []
    shown: dict[str, str] = {}
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        specs = compat.layer_specs(group)
        views = [kv_caches[name] for name in specs]
        fields = {
            "layers": [[name, repr(spec)] for name, spec in specs.items()],
            "pages": [[str(view.dtype), view.shape[1:], view.stride()[1:]] for view in views],
            "backend": sorted({_backend(layers.get(name)) for name in specs}),
            "state_layout": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT", ""),
            "kv_scales": [_scales(layers.get(name)) for name in specs],
            "hardware": sorted({_hardware(view.device) for view in views}),
        }
        texts = {name: readable(value) for name, value in fields.items()}
        shard_id = keys.shard_id(place | texts | {"group": number})
        groups.append(GroupShard(shard_id, layout.block_bytes[number]))
        for name, text in texts.items():
            shown[name] = readable(f"{shown[name]} {text}") if name in shown else text
    return WorkerHello(engine_id(vllm_config), shard, tuple(groups), shown)


def _backend(layer: Any) -> str:
    return layer.get_attn_backend().__name__ if hasattr(layer, "get_attn_backend") else ""


def _scales(layer: Any) -> list[object]:
    return [getattr(layer, name, None) for name in ("_k_scale_float", "_v_scale_float")]


def _hardware(device: torch.device) -> str:
    """The CPU backend packs a page for the instruction set that it finds."""
    if device.type != "cpu":
        return "rocm" if torch.version.hip else device.type
    return f"{torch.backends.cpu.get_cpu_capability()}, AMX {torch.cpu._is_amx_tile_supported()}"
