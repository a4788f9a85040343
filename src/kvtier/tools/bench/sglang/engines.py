"""SGLang engines with no cache, with kvtier, or with the hierarchical cache."""

import json
import random
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvtier.errors import UserError
from kvtier.tools import sglang_command
from kvtier.tools.bench.facts import Shape
from kvtier.tools.harness.sglang import CPU_ENV, CPU_FLAGS, SglangEngine
from kvtier.tools.harness.vllm import BaseEngine

HICACHE = "sglang-hicache"
# As a tier, its RAM repeats the device's KV, which leaves little for reads from disk.
_AS_BUFFER = ("--hicache-host-memory-mode", "buffer_only")
_WAITING = ("--hicache-storage-prefetch-policy", "wait_complete")
HICACHE_MODES = {HICACHE: (), f"{HICACHE}-buffer": (*_AS_BUFFER, *_WAITING)}
_LAUNCHER = "kvtier.tools.bench.sglang.launch"
_READ_WORKERS = 4


def engine(
    command: Sequence[str], log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
) -> SglangEngine:
    """`connector` is as for vLLM. Every system gets the same pages."""
    words = [*sglang_command.with_pages(command), "--enable-metrics"]
    if connector:
        words = sglang_command.wired(words, connector["kv_connector_extra_config"])
    return SglangEngine(words, log, env)


def cpu_engine(
    model: str | Path,
    *flags: str,
    log: Path,
    connector: Mapping[str, Any] | None,
    env: Mapping[str, str],
) -> SglangEngine:
    if not find_spec("sglang"):
        raise UserError("SGLang was not found: run kvtier in the environment that has it")
    command = [sys.executable, "-m", _LAUNCHER, "--model-path", str(model), *CPU_FLAGS, *flags]
    # A CPU computes on the scheduler's own thread, so there is nothing to overlap.
    made = engine([*command, "--disable-overlap-schedule"], log, connector, CPU_ENV | dict(env))
    made.model = str(model)
    return made


def add_hicache(made: BaseEngine, disk: Path, disk_size: int, *flags: str) -> None:
    config = {"max_size": disk_size, "read_workers": _READ_WORKERS}
    made.command += ["--enable-hierarchical-cache", "--hicache-storage-backend", "fast_file"]
    made.command += ["--hicache-storage-backend-extra-config", json.dumps(config), *flags]
    if _LAUNCHER in made.command:  # which has these copies for a CPU
        made.command += ["--hicache-io-backend=direct", "--hicache-mem-layout=page_first_direct"]
    made.env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(disk)


def describe(made: BaseEngine) -> tuple[Shape, str]:
    """With SGLang's release."""
    info = json.loads(made.call("/server_info"))
    shape = Shape(
        max_tokens=info["max_req_input_len"],
        rank_tokens=info["max_total_num_tokens"],
        ranks=info["dp_size"] * info["attn_dp_size"],
        shards=info["tp_size"] // info["attn_dp_size"],
        block_tokens=info["page_size"],
        on_cpu=info["device"] == "cpu",
    )
    return shape, info["version"]


def crowd_device(made: BaseEngine) -> None:
    """A flush would empty the hierarchical cache's RAM too, so other prompts take the device."""
    shape, _ = describe(made)
    length = min(shape.max_tokens, shape.rank_tokens // 2) - 2
    for rank in range(shape.ranks):
        for _ in range(shape.rank_tokens // length + 1):
            body = {"input_ids": random.choices(range(100, 200), k=length), "routed_dp_rank": rank}
            made.post("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
