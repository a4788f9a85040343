"""The bytes of KV that a token takes, from a model's config.json."""

import json
import os
from pathlib import Path
from typing import Annotated

import msgspec

from kvtier.errors import UserError

_VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_FIX = "Give a Hugging Face config.json, or use --capacity-tokens"
_MOST_BYTES = 16 << 20
_Count = Annotated[int, msgspec.Meta(le=2**32)]


class _Config(msgspec.Struct):
    text_config: "_Config | None" = None
    num_hidden_layers: _Count | None = None
    layer_types: list[str] | None = None
    num_attention_heads: _Count | None = None
    num_key_value_heads: _Count | None = None
    hidden_size: _Count | None = None
    head_dim: _Count | None = None
    kv_lora_rank: _Count | None = None
    qk_rope_head_dim: _Count | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


def kv_bytes_per_token(path: Path) -> int:
    """For KV in the model's own dtype. `path` is the config or the model's folder."""
    file = path / "config.json" if os.path.isdir(path) else path
    try:
        with file.open("rb") as stream:
            raw = stream.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        outer = msgspec.json.decode(raw.decode(json.detect_encoding(raw)), type=_Config)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. {_FIX}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(f"{file} is not a model's config: {error}. {_FIX}") from None
    config = outer.text_config or outer
    if other := [kind for kind in config.layer_types or () if not _keeps_kv(kind)]:
        raise UserError(
            f"{file} has {other[0]} layers, with no size a token: use --capacity-tokens"
        )
    dtype = config.dtype or config.torch_dtype or outer.dtype or outer.torch_dtype or ""
    size = (config.num_hidden_layers or 0) * _values_per_layer(config) * _VALUE_BYTES.get(dtype, 2)
    if size <= 0:
        raise UserError(f"{file} does not give the layers and attention heads. {_FIX}")
    return size


def _keeps_kv(layer_type: str) -> bool:
    return layer_type.endswith("attention") and layer_type != "linear_attention"


def _values_per_layer(config: _Config) -> int:
    if config.kv_lora_rank:  # latent attention keeps one vector for all heads
        return config.kv_lora_rank + (config.qk_rope_head_dim or 0)
    if not config.num_attention_heads:
        return 0
    head_dim = config.head_dim or (config.hidden_size or 0) // config.num_attention_heads
    return 2 * (config.num_key_value_heads or config.num_attention_heads) * head_dim
