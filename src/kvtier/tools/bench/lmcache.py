"""LMCache, the peer: its server and its connector, in each of its modes."""

import json
import os
import sys
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from kvtier.tools.bench.facts import Shape
from kvtier.tools.bench.options import Setup
from kvtier.tools.harness.processes import HOST, Process, free_port

# For each system: who copies KV, and whether prefetch starts when a request arrives.
MODES = {
    "lmcache-default": ("engine_driven", False),
    "lmcache-eager": ("engine_driven", True),
    "lmcache-driven": ("lmcache_driven", True),
}
_SHARED_MEMORY = Path("/dev/shm")


def version(folder: Path | None) -> str | None:
    path = [str(folder)] if folder else sys.path
    return next((found.version for found in distributions(name="lmcache", path=path)), None)


class LMCacheServer(Process):
    """With the `shape` of a user's engine, it is set up for that one's device and workers."""

    health_path = "/healthcheck"

    def __init__(
        self, mode: str, setup: Setup, disk: Path, log: Path, shape: Shape | None = None
    ) -> None:
        transfer, eager_prefetch = MODES[mode]
        if mode == "lmcache-default" and shape and not shape.on_cpu:
            transfer = "lmcache_driven"  # its default on a GPU
        port, http_port = free_port(), free_port()
        self._pool = f"lmcache_l1_pool_bench_{os.getpid()}_{port}"
        self._earlier_files = set(_SHARED_MEMORY.glob("lmcache_kv_*"))
        # It reads GiB. The paced workloads' figures are with the 7% more that GB give it.
        adapter = {
            "type": "fs_native",
            "base_path": str(disk),
            "use_odirect": True,
            "max_capacity_gb": setup.disk_size / (2**30 if shape else 1e9),
            "eviction": {"eviction_policy": "LRU"},
        }
        command = [sys.executable, "-m", "lmcache.cli.main", "server", "--host", HOST]
        command += ["--port", str(port), "--http-host", HOST, "--http-port", str(http_port)]
        command += ["--l1-size-gb", f"{setup.ram / 2**30:.3f}", "--no-l1-use-lazy"]
        command += ["--eviction-policy", "LRU", "--l2-adapter", json.dumps(adapter)]
        command += ["--supported-transfer-mode", transfer]
        if transfer == "engine_driven":
            command += ["--shm-name", self._pool]
        if shape:
            # By default one thread copies for all workers.
            command += ["--max-workers", str(shape.ranks * shape.shards)]
        if shape and transfer == "lmcache_driven":
            command.append("--separate-object-groups")  # a hybrid model's windows load apart
        env = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
        if setup.lmcache_path:
            folders = [str(setup.lmcache_path.resolve()), os.environ.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        super().__init__(command, http_port, log, env)
        self.connector: dict[str, Any] = {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {
                "lmcache.mp.host": f"tcp://{HOST}",
                "lmcache.mp.port": port,
                "lmcache.mp.mp_transfer_mode": transfer,
                "lmcache.mp.eager_prefetch": eager_prefetch,
            },
        }
        if shape and mode != "lmcache-default":
            # Answers come back in the next prompt.
            self.connector["kv_connector_extra_config"]["lmcache.mp.save_decode_cache"] = True
        self.after_stop = self._remove_shared_memory

    def pending_writes(self) -> int:
        stores = json.loads(self.call("/status"))["storage_manager"]["store_controller"]
        return int(stores["pending_keys_count"] + stores["in_flight_task_count"])

    def _remove_shared_memory(self) -> None:
        """It leaves some behind, and so do engines that have ended."""
        (_SHARED_MEMORY / self._pool).unlink(missing_ok=True)
        for file in set(_SHARED_MEMORY.glob("lmcache_kv_*")) - self._earlier_files:
            with suppress(OSError):
                if _has_ended(pid=file.name.split("_")[2]):
                    file.unlink()


def _has_ended(pid: str) -> bool:
    try:
        return not Path("/proc", pid, "maps").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return True
