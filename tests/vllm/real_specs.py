"""Real models' KV layers, from vLLM's own classes built on the meta device."""

import importlib.util
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.worker.gpu import attn_utils

from kvtier.vllm import dry_run
from tests.vllm.fake_model import NEWEST
from tests.vllm.rig import write_model

HOPPER = DeviceCapability(9, 0)
DSPARK_LAYERS = 3
_NAMES = ("model.layers.0.attn", "model.layers.1.attn")


def v4_flash(layers=43):
    """What bears on attention in DeepSeek V4-Flash's config.json, with a shorter context."""
    return {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "compress_ratios": [0, 0, *[4, 128] * 21][:layers],
        "sliding_window": 128,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 512,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 2048},
    }


def write_config(folder, config):
    """Only once, so that the engines of a test have the same model."""
    if not folder.exists():
        (write_model(folder) / "config.json").write_text(json.dumps(config))
    return folder


def inspecting_here():
    """vLLM would import each architecture in a new process, which takes ten seconds."""
    return mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect())


def built_by(build):
    """Makes a `kind` for `Rig` of a function that builds layers, which enter the config."""

    def kinds(config):
        ranks = config.parallel_config.tensor_parallel_size
        layers = config.compilation_config.static_forward_context
        with (
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
            torch.device("meta"),
            dry_run._OnMeta(),
            mock.patch.multiple(torch.cuda, Stream=dry_run._Unused, Event=dry_run._Unused),
            mock.patch.object(
                parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=ranks)
            ),
            mock.patch.object(CpuPlatform, "get_device_capability", return_value=HOPPER),
            mock.patch.object(config.kernel_config, "enable_jit_warmup", False),
        ):
            if not layers:  # the workers share them
                build(config)
            read = attn_utils.get_kv_cache_layer_configs if NEWEST else attn_utils.get_kv_cache_spec
            return {name: lambda layer=layer: layer for name, layer in read(config).items()}

    return kinds


def preferred_layout(rig):
    """That of the layers' backends, which vLLM would pick."""
    layers = rig.core.vllm_config.compilation_config.static_forward_context.values()
    return get_supported_kv_cache_layouts({each.get_attn_backend() for each in layers})[0].name


@built_by
def deepseek_v4(config):
    """As on CUDA. DSpark's layers are of the same class, numbered past the target's."""
    from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

    targets = config.model_config.hf_config.num_hidden_layers
    for number in range(targets + (DSPARK_LAYERS if config.speculative_config else 0)):
        layer = DeepseekV4FlashMLAAttention(config, f"model.layers.{number}.attn")
        layer.swa_cache_layer.is_draft_layer = number >= targets


def v41():
    """A few layers of each kind: a window alone, compressed by 2 with a ring, and uncompressed."""
    sources = {"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3]}
    # Under its own name, vLLM 0.32 wants a tokenizer for images.
    architecture = "DeepseekV41ForCausalLM" if NEWEST else "DeepseekV4ForCausalLM"
    names = {"architectures": [architecture], "model_type": "deepseek_v41"}
    text = v4_flash(4) | names | sources | {"compress_ratios": [0, 2, 2, 1]}
    return names | {"text_config": text}


@built_by
def deepseek_v41(config):
    from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention

    for number in range(config.model_config.hf_config.num_hidden_layers):
        DeepseekV4FlashMLAAttention(config, f"model.layers.{number}.attn")


def _attention(config, name, **more):
    """vLLM's common layer. It stands in for a family's own, which needs a GPU's kernels."""
    return Attention(8, 128, 1.0, 2, cache_config=config.cache_config, prefix=name, **more)


@built_by
def glm5_next(config):
    # The package's own imports need torchvision, so it is entered without running them.
    package = importlib.util.module_from_spec(importlib.util.find_spec("vllm.models.glm5next"))
    sys.modules.setdefault(package.__name__, package)
    from vllm.models.glm5next.common.attention import Glm5NextIndexerCache, Glm5NextTailCache

    same = {"cache_config": config.cache_config, "index_kpool": 4}
    for name in _NAMES:
        _attention(config, name)
        Glm5NextIndexerCache(head_dim=132, dtype=torch.uint8, prefix=f"{name}.k_cache", **same)
        Glm5NextTailCache(head_dim=128, dtype=torch.bfloat16, prefix=f"{name}.tail_cache", **same)


@built_by
def qwen4_exp(config):
    try:
        from vllm.models.qwen4_exp.common.qsa_indexer import QSACompressedKeyCache, QSARawKeyCache
    except ImportError:  # until 0.34
        from vllm.models.qwen4_exp.common.qsa_cache import QSACompressedKeyCache
        from vllm.models.qwen4_exp.common.qsa_cache import QSAKeyStateCache as QSARawKeyCache

    same = {"head_size": 128, "dtype": torch.bfloat16, "compress_ratio": 4}
    same |= {"cache_config": config.cache_config, "vllm_config": config}
    for name in _NAMES:
        _attention(config, name)
        QSARawKeyCache(cache_rope_positions=True, prefix=f"{name}.raw_key_cache", **same)
        QSACompressedKeyCache(prefix=f"{name}.compressed_key_cache", **same)


@built_by
def step5(config):
    from vllm.models.step5.common.csa_tail_ring import Step5CSATailRing
    from vllm.models.step5.common.sparse_summary_cache import Step5SparseSummaryCacheLayer

    same = {"static_forward_context": config.compilation_config.static_forward_context}
    for name in _NAMES:
        main = _attention(config, name)
        Step5SparseSummaryCacheLayer(prefix=f"{name}.summary", target_impl=main.impl, **same)
        Step5CSATailRing(
            prefix=f"{name}.ring", main_layer_name=name, num_speculative_tokens=0, **same
        )


@built_by
def hy_v4_flash(config):
    from vllm.models.hy_v4_flash.common.indexpool_cache import IndexPoolCache

    for name in _NAMES:
        _attention(config, name)
        IndexPoolCache(f"{name}.k_cache", config.cache_config, 4)
        IndexPoolCache(f"{name}.tail_cache", config.cache_config, 4, tail=True)


def dflash_draft():
    shape = {"num_hidden_layers": 1, "num_attention_heads": 8, "hidden_size": 64, "vocab_size": 256}
    return {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"} | shape


@built_by
def dflash(config):
    for name in _NAMES:
        _attention(config, name)
    _attention(config, "model.layers.2.attn", per_layer_sliding_window=300).is_draft_layer = True
