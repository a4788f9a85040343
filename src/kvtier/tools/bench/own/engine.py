"""The user's command as a process."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvtier.tools.bench.own.command import DEVICE_FLAG, Command
from kvtier.tools.bench.sglang.engines import engine as sglang_engine
from kvtier.tools.bench.systems import EngineFactory
from kvtier.tools.engine_flags import CONNECTOR_FLAG
from kvtier.tools.harness.processes import HOST, free_port
from kvtier.tools.harness.vllm import VLLM_ENV, BaseEngine
from kvtier.tools.sglang_command import starts_sglang

# These describe the engine. Other KVTIER_* variables may name a production cache.
_ENGINE_VARIABLES = ("KVTIER_WEIGHTS_ID", "KVTIER_COPY_PATH", "KVTIER_PREFILL_SPEED")
# On a CPU, vLLM would compute on fewer cores with a connector than without.
_SPARE_CORES = "VLLM_CPU_NUM_OF_RESERVED_CPU"


def own_engines(command: Command, device: int | None, scratch: Path) -> EngineFactory:
    """Our flags come last, so they override the command's and those of its --config file."""

    def vllm_engine(
        log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
    ) -> BaseEngine:
        port = free_port()
        words = [*command.words, "--host", HOST, "--port", str(port)]
        words.append("--enable-prompt-tokens-details")
        if device:
            words += [DEVICE_FLAG, str(device)]
        if connector:
            # As `kvtier run` sets it. Without it, a peer's failed load would fail its request.
            config = {**connector, "kv_load_failure_policy": "recompute"}
            words += [CONNECTOR_FLAG, json.dumps(config)]
        variables = VLLM_ENV | {_SPARE_CORES: os.environ.get(_SPARE_CORES, "1"), **env}
        variables["VLLM_RPC_BASE_PATH"] = str(scratch)  # vLLM leaves its sockets behind
        return BaseEngine(words, port, log, variables)

    def make(
        name: str, log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
    ) -> BaseEngine:
        if starts_sglang(command.words):
            engine: BaseEngine = sglang_engine(command.words, log, connector, env)
        else:
            engine = vllm_engine(log, connector, env)
        if name == "kvtier":
            engine.env |= {key: os.environ[key] for key in _ENGINE_VARIABLES if key in os.environ}
        if command.api_key:
            engine.headers = {"Authorization": f"Bearer {command.api_key}"}
        return engine

    return make
