"""Learns from a running engine what the sizing needs."""

import json
import re
from http.client import HTTPException
from typing import Any

from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.facts import Pace, Shape
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.results import Request
from kvtier.tools.bench.sglang import engines as sglang
from kvtier.tools.bench.text import fresh_text
from kvtier.tools.harness.sglang import SglangEngine
from kvtier.tools.harness.vllm import BaseEngine

_WARM_UP_WORDS = 512
_ANSWER_LEN = 9
_LONGEST_SECONDS = 30


def served_model(engine: BaseEngine) -> tuple[str, int]:
    """Its name and the most tokens in a request. Adapters are listed after the model."""
    try:
        model = json.loads(engine.call("/v1/models"))["data"][0]
        return str(model["id"]), int(model["max_model_len"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise UserError(f"/v1/models did not name the model ({error}): see {engine.log}") from None


def describe(engine: BaseEngine) -> tuple[Shape, dict[str, str]]:
    """The engine's shape, and the names of its GPUs and release."""
    if isinstance(engine, SglangEngine):
        shape, release = sglang.describe(engine)
        return shape, {"sglang": printable(release)}
    info = _optional(engine, "/server_info")
    config = str(info.get("vllm_config"))
    sizes = re.findall(r"\b(?:tensor|pipeline)_parallel_size=(\d+)", config)
    shards = int(sizes[0]) * int(sizes[1]) if len(sizes) == 2 else 1
    ranks = _cache_configs(engine)
    shape = Shape(
        max_tokens=served_model(engine)[1],
        rank_tokens=int(ranks[0]["kv_cache_size_tokens"]),
        ranks=len(ranks),
        shards=shards,
        block_tokens=int(ranks[0]["block_size"]),
        on_cpu="device_config=cpu" in config,
    )
    names = {"gpu": info.get("system_env", {}).get("nvidia_gpu_models")}
    names["vllm"] = _optional(engine, "/version").get("version")
    return shape, {
        key: printable(" ".join(str(name).split())) for key, name in names.items() if name
    }


def device_tokens(engine: BaseEngine) -> int:
    if isinstance(engine, SglangEngine):
        return sglang.describe(engine)[0].device_tokens
    return sum(int(rank["kv_cache_size_tokens"]) for rank in _cache_configs(engine))


async def warm_up(client: Client, shape: Shape) -> Request:
    """Kernels are compiled on first use, which no figure should include."""
    return await _ask(client, min(_WARM_UP_WORDS, shape.max_tokens // 8))


async def measure_pace(client: Client, shape: Shape) -> Pace:
    """Prefill slows with length, so the timed prompt is as long as a conversation will be."""
    words = min(_WARM_UP_WORDS, shape.max_tokens // 8)
    rough = _pace(await warm_up(client, shape), words)
    tokens = min(sizing.room(shape) - _ANSWER_LEN, rough.prefill_speed * _LONGEST_SECONDS)
    words = max(words, int(tokens / rough.tokens_per_word))
    return _pace(await _ask(client, words), words)


async def _ask(client: Client, words: int) -> Request:
    request, _ = await client.ask(fresh_text(words), _ANSWER_LEN, measured=False)
    if request.error or not request.prompt_tokens:
        raise UserError(f"a prompt of {words:,} words failed: {request.error or 'no token count'}")
    return request


def _pace(request: Request, words: int) -> Pace:
    assert request.ttft
    step_seconds = (request.latency - request.ttft) / (_ANSWER_LEN - 1)
    # A few special tokens must not make the same model give other sizes on another run.
    tokens_per_word = max(1.0, round(request.prompt_tokens / words, 2))
    return Pace(request.prompt_tokens / request.ttft, step_seconds, tokens_per_word)


def _cache_configs(engine: BaseEngine) -> list[dict[str, str]]:
    """One for each data-parallel rank. Several API servers may each report every rank."""
    ranks = {
        sample.labels.get("engine"): sample.labels
        for sample in engine.metrics().samples
        if sample.name == "vllm:cache_config_info"
        and sample.labels.get("kv_cache_size_tokens", "").isdigit()
    }
    if not ranks:
        raise UserError(
            "the engine's metrics do not give the size of its KV cache: "
            "serve a model that generates text, with vLLM 0.32 or newer"
        )
    return list(ranks.values())


def _optional(engine: BaseEngine, path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(engine.call(path)))
    except (OSError, HTTPException, ValueError):
        return {}
