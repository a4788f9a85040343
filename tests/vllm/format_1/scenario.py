"""The engine that wrote `entries.tar.xz`. Any change here, or to the fake model's bytes, is a miss.

kvtier derives the keys as it always does. Only what it reads from the machine, vLLM and
transformers is held still, so that one fixture serves every processor and release.
"""

import contextlib
import os

import pytest
import torch
import vllm
from transformers import LlamaConfig
from vllm.v1 import kv_cache_interface as specs

from tests.vllm import fake_model
from tests.vllm.rig import running, write_model

CHUNK_TOKENS = 64
CHUNKS = 3
PROMPT = [number * 37 % 251 for number in range(CHUNKS * CHUNK_TOKENS + 1)]
SERVER_FLAGS = ("--chunk-size", str(CHUNK_TOKENS), "--timeout", "30")

_WINDOW = 20  # its chunks hold fewer blocks than those of full attention
# The last two vary, and must stay out of the keys.
_CONFIG_FIELDS = ("model_type", "hidden_size", "id2label", "_name_or_path", "transformers_version")


@contextlib.contextmanager
def engine(server, folder, large_weights=False):
    """Two tensor-parallel ranks, each with a sliding-window group and a full one."""
    with pytest.MonkeyPatch.context() as patch:
        _hold_surroundings_still(patch)
        patch.setattr(fake_model, "WINDOW", _WINDOW)
        model = write_model(folder / ("large" if large_weights else "small"))
        if large_weights:
            _write_sparse_weights(model / "more.safetensors")
        arguments = {"tensor_parallel_size": 2, "block_size": 16, "blocks": 1024}
        with running(model, server.connector(), "hybrid", **arguments) as rig:
            server.wait_for_engines()
            yield rig


def _write_sparse_weights(path):
    """Weights of a real model's size are identified by samples, and small ones by all bytes."""
    header = b'{"a": {"data_offsets": [0, 20000]}, "b": {"data_offsets": [20000, 50000]}}'
    tensors = bytes(number % 251 for number in range(50000))
    path.write_bytes(len(header).to_bytes(8, "little") + header + tensors)
    os.truncate(path, 3 << 30)
    os.utime(path, (1e9, 1e9))  # older than the engine


def _hold_surroundings_still(patch):
    whole_config = LlamaConfig.to_dict

    def lasting_config(config):
        return {name: whole_config(config)[name] for name in _CONFIG_FIELDS}

    def lasting_repr(spec):
        return f"Spec({spec.block_size}, {spec.num_kv_heads}, {spec.head_size}, {spec.dtype})"

    patch.setattr(LlamaConfig, "to_dict", lasting_config)
    for name in ("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec"):
        if hasattr(specs, name):
            patch.setattr(getattr(specs, name), "__repr__", lasting_repr)
    patch.setattr(vllm, "__version__", "0.32.0")
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    patch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    patch.delenv("PYTHONHASHSEED", raising=False)
    patch.delenv("VLLM_SSM_CONV_STATE_LAYOUT", raising=False)
