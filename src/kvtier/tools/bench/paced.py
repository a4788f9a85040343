"""The paced engine: a real one that computes nothing and takes a GPU's time over it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.bench.options import ModelShape
from kvtier.tools.bench.sglang.engines import cpu_engine
from kvtier.tools.bench.text import WORDS
from kvtier.tools.harness.vllm import BaseEngine, Engine

BLOCK_TOKENS = 128
_STEP_TOKENS = 6144
LAYER_BYTES = 512  # a token's K and V for one head of 128 in bfloat16
# The run of layers that each shape repeats.
_PATTERNS = {
    ModelShape.DENSE: ["full_attention"],
    ModelShape.GEMMA3: ["sliding_attention"] * 5 + ["full_attention"],
}
_ENV = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # or idle OpenMP threads spin through every sleep
}


def least_bytes_per_token(shape: ModelShape) -> int:
    return len(_PATTERNS[shape]) * LAYER_BYTES


class PacedEngine(Engine):
    """Writes its dummy model to `folder`. Prompts are `text.fresh_text` or token ids below 256."""

    def __init__(
        self,
        folder: Path,
        *vllm_args: str,
        device_bytes: int,
        max_tokens: int = 32_768,
        prefill_speed: float = 22_000,
        bytes_per_token: int = 18_432,
        shape: ModelShape = ModelShape.DENSE,
        worker: str = "kvtier.tools.bench.paced_worker.PacedWorker",
        connector: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        log: Path,
    ) -> None:
        write_model(folder, shape, bytes_per_token, prefill_speed, device_bytes, max_tokens)
        flags = {
            "--served-model-name": "paced",
            "--worker-cls": worker,
            "--load-format": "dummy",
            "--dtype": "bfloat16",
            "--block-size": BLOCK_TOKENS,
            "--max-num-batched-tokens": _STEP_TOKENS,
            "--max-model-len": max_tokens,
            "--kv-cache-memory-bytes": device_bytes,
        }
        args = [str(part) for flag in flags.items() for part in flag]
        env = _ENV | dict(env or {})
        super().__init__(folder, *args, *vllm_args, connector=connector, env=env, log=log)
        self.model = "paced"


def paced_sglang(
    folder: Path,
    *,
    device_bytes: int,
    max_tokens: int,
    prefill_speed: float,
    bytes_per_token: int,
    shape: ModelShape,
    connector: Mapping[str, Any] | None,
    env: Mapping[str, str],
    log: Path,
) -> BaseEngine:
    """The same model, with the same steps and blocks."""
    write_model(folder, shape, bytes_per_token, prefill_speed, device_bytes, max_tokens)
    flags = {
        "--served-model-name": "paced",
        "--load-format": "dummy",
        "--dtype": "bfloat16",
        "--page-size": BLOCK_TOKENS,
        "--chunked-prefill-size": _STEP_TOKENS,
        "--context-length": max_tokens + 16,  # SGLang keeps a few tokens of it back
        "--max-total-tokens": device_bytes // bytes_per_token,
        "--swa-full-tokens-ratio": 1,
        "--max-running-requests": 256,
    }
    args = [str(part) for flag in flags.items() for part in flag]
    made = cpu_engine(folder, *args, log=log, connector=connector, env=_ENV | dict(env))
    made.model = "paced"
    return made


def _architecture(shape: ModelShape, layers: int) -> dict[str, Any]:
    if shape is ModelShape.DENSE:
        return {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "head_dim": 128,
        "sliding_window": 1024,
        "layer_types": _PATTERNS[shape] * (layers // len(_PATTERNS[shape])),
    }


def write_model(
    folder: Path,
    shape: ModelShape,
    bytes_per_token: int,
    prefill_speed: float,
    device_bytes: int,
    max_tokens: int,
) -> None:
    if bytes_per_token % (least := least_bytes_per_token(shape)):
        why = f": {shape} repeats {least // LAYER_BYTES} layers" if least > LAYER_BYTES else ""
        raise UserError(f"--bytes-per-token must be a multiple of {least}, like 18432{why}")
    needed = (max_tokens + 2 * BLOCK_TOKENS) * bytes_per_token
    if device_bytes < needed:
        raise UserError(
            f"the device cache must hold one request of {max_tokens:,} tokens: "
            f"raise --device above {format_size(needed)}"
        )
    layers = bytes_per_token // LAYER_BYTES
    tokens = WORDS + [f"<{number}>" for number in range(len(WORDS), 256)]
    files = {
        "config.json": {
            **_architecture(shape, layers),
            "num_hidden_layers": layers,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "hidden_size": 128,
            "intermediate_size": 128,
            "max_position_embeddings": 131_072,
            "vocab_size": len(tokens),
            "step_seconds": 0.010,
            "prefill_speed": prefill_speed,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {
                "type": "WordLevel",
                "vocab": {token: number for number, token in enumerate(tokens)},
                "unk_token": tokens[-1],
            },
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
