"""The systems under test, behind the few operations that workloads need."""

import shlex
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from kvtier.errors import UserError
from kvtier.tools.bench import offloading
from kvtier.tools.bench.facts import Shape
from kvtier.tools.bench.lmcache import LMCacheServer
from kvtier.tools.bench.options import EngineName, ModelShape, PacedSetup, Setup
from kvtier.tools.bench.paced import BLOCK_TOKENS, PacedEngine, least_bytes_per_token, paced_sglang
from kvtier.tools.bench.sglang.engines import HICACHE_MODES, add_hicache, crowd_device
from kvtier.tools.harness.processes import HOST, Process, free_port, wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.vllm import BaseEngine

STALL = "stall milliseconds"
_STORE_LAG = 0.5  # stores and counters follow a reply by a moment


class EngineFactory(Protocol):
    def __call__(
        self, name: str, log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
    ) -> BaseEngine: ...


def floor_bytes(shape: ModelShape, tokens: int) -> int:
    return (tokens + tokens // 10 + 4 * BLOCK_TOKENS) * least_bytes_per_token(shape)


def paced_engines(setup: PacedSetup, folder: Path, longest: int, total: int) -> EngineFactory:
    """Engines for requests of up to `longest` tokens. The floor's holds `total` tokens."""

    def make(
        name: str, log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
    ) -> BaseEngine:
        bytes_per_token, device = setup.bytes_per_token, setup.device
        flags = []
        if name == "floor":
            # Nothing copies the floor's KV, so its size costs no time: few layers let any fit.
            bytes_per_token = least_bytes_per_token(setup.shape)
            device = floor_bytes(setup.shape, total)
            if setup.shape is not ModelShape.DENSE:
                # By default vLLM keeps a window only where a prompt ends, and recomputes answers.
                flags = ["--prefix-cache-retention-interval", str(BLOCK_TOKENS)]
        model = folder / f"model-{bytes_per_token}"
        make_paced: Callable[..., BaseEngine] = partial(PacedEngine, model, *flags)
        if setup.engine is EngineName.SGLANG:
            make_paced = partial(paced_sglang, model)
        return make_paced(
            device_bytes=device,
            max_tokens=longest,
            prefill_speed=setup.prefill_speed,
            bytes_per_token=bytes_per_token,
            shape=setup.shape,
            connector=connector,
            env=env,
            log=log,
        )

    return make


class System:
    """A server that someone else runs, and the base of those that the benchmark starts."""

    def __init__(self, name: str, url: str, model: str) -> None:
        self.name, self.url, self.model = name, url, model
        self.engines: list[BaseEngine] = []
        self.processes: list[Process] = []
        self.ranks = 1  # data-parallel, in each engine

    def wait_until_connected(self) -> None:
        """Wait for what a process's health check does not cover."""

    def settle(self) -> None:
        """Wait until the stores of answered requests have finished."""

    def drop_device(self) -> None:
        """Leave KV only where an overfull device would: the floor's never is."""
        if self.name != "floor":
            for engine in self.engines:
                engine.reset_device_cache()

    def drop_to_disk(self) -> None:
        self.settle()
        self.drop_device()

    def forget(self) -> None:
        """Empty what can be emptied between cases."""
        self.drop_to_disk()

    def counters(self) -> Counter[str]:
        """Prompt tokens by source so far, and STALL where it is known."""
        counts = Counter[str]()
        for engine in self.engines:
            counts.update({name: int(n) for name, n in engine.prompt_tokens().items()})
        return counts


class Plain(System):
    """An engine without a connector."""

    def __init__(self, name: str, engine: BaseEngine) -> None:
        super().__init__(name, engine.url, engine.model)
        self.engines, self.processes = [engine], [engine]


class KVTier(System):
    def __init__(self, front: System, server: CacheServer) -> None:
        super().__init__(front.name, front.url, front.model)
        self.server, self.engines = server, front.engines
        self.processes = [server, *front.processes]

    def wait_until_connected(self) -> None:
        self.server.wait_for_engines(len(self.engines) * self.ranks)

    def settle(self) -> None:
        time.sleep(_STORE_LAG)
        wait_until(lambda: not self.server.disk().pending_writes, "disk writes")

    def drop_to_disk(self) -> None:
        self.drop_device()
        self.settle()
        self.server.clear("ram")

    def forget(self) -> None:
        self.drop_to_disk()
        self.server.clear("disk")

    def has_lost_hits(self) -> bool:
        return bool(self.server.state().missed_tokens.get("evicted"))

    def counters(self) -> Counter[str]:
        time.sleep(_STORE_LAG)
        metrics = self.server.metrics()
        totals = metrics.by("kvtier_prompt_tokens_total", "source")
        totals[STALL] = 1000 * metrics.total("kvtier_engine_stall_seconds_total")
        return Counter({name: int(total) for name, total in totals.items()})


class LMCache(Plain):
    def __init__(self, name: str, engine: BaseEngine, server: LMCacheServer) -> None:
        super().__init__(name, engine)
        self.server, self.processes = server, [server, engine]

    def settle(self) -> None:
        time.sleep(_STORE_LAG)
        wait_until(lambda: not self.server.pending_writes(), "LMCache's disk writes")

    def drop_to_disk(self) -> None:
        self.drop_device()
        self.settle()
        self.server.call("/cache/clear", "POST")


class Offloading(Plain):
    def __init__(self, name: str, engine: BaseEngine, disk: Path, disk_size: int) -> None:
        super().__init__(name, engine)
        self._disk, self._disk_size = disk, disk_size
        self._least_free = shutil.disk_usage(disk).free - disk_size

    def check_quota(self) -> None:
        """It has none of its own, and would fill the disk."""
        free = shutil.disk_usage(self._disk).free
        if free >= self._least_free:
            return
        # Others write to this file system too. Its files are many, so they are counted only now.
        room = self._disk_size
        for path in self._disk.rglob("*"):
            with suppress(FileNotFoundError):
                room -= path.stat().st_size if path.is_file() else 0
        if room < 0:
            raise UserError("its files outgrew --disk-size: raise that, or lower --device")
        self._least_free = free - room

    def settle(self) -> None:
        time.sleep(_STORE_LAG)

    def drop_to_disk(self) -> None:
        self.drop_device()
        self.settle()
        # This finishes its writes, empties its RAM and keeps its files.
        self.engines[0].reset_device_cache(connector_too=True)


class HiCache(Plain):
    def settle(self) -> None:
        time.sleep(_STORE_LAG)

    def drop_device(self) -> None:
        crowd_device(self.engines[0])

    def drop_to_disk(self) -> None:
        self.settle()
        self.engines[0].reset_device_cache()  # this waits for its writes, and empties its RAM


def build(
    name: str,
    setup: Setup,
    make_engine: EngineFactory,
    socket: Path,
    disk: Path,
    logs: Path,
    shape: Shape | None = None,
) -> System:
    """The named system, not yet started."""

    def engine(
        connector: Mapping[str, Any] | None = None, env: Mapping[str, str] | None = None
    ) -> BaseEngine:
        return make_engine(name, logs / f"{name}-engine.log", connector, env or {})

    server_log = logs / f"{name}-server.log"
    if name == "kvtier":
        server = CacheServer(*server_flags(setup, disk), socket=socket, log=server_log)
        return KVTier(Plain(name, engine(server.connector())), server)
    if name.startswith("lmcache"):
        peer = LMCacheServer(name, setup, disk, server_log, shape)
        return LMCache(name, engine(peer.connector, peer.env), peer)
    if name == offloading.NAME:
        assert shape, "only a user's engine can be on a GPU"
        connector = offloading.connector(setup.ram, disk, shape)
        offloader = engine(connector)
        offloader.after_stop = partial(offloading.remove_pools, connector["engine_id"])
        return Offloading(name, offloader, disk, setup.disk_size)
    if name in HICACHE_MODES:
        size = ["--hicache-ratio", str(setup.ram / setup.device)]
        if shape:  # a user's engine, whose device may have any size. This is for each rank, in GB
            gigabytes = max(1, setup.ram // (shape.ranks * shape.shards * 10**9))
            size = ["--hicache-size", str(gigabytes)]
        hierarchical = engine()
        add_hicache(hierarchical, disk, setup.disk_size, *size, *HICACHE_MODES[name])
        return HiCache(name, hierarchical)
    return Plain(name, engine())


def nixl(role: str) -> tuple[dict[str, str], dict[str, str]]:
    """NixlConnector's config and variables, for a CPU and loopback."""
    env = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,sm,self"}
    env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": HOST, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}, env


def server_flags(setup: Setup, disk: Path) -> list[str]:
    tiers = ["--ram", f"{setup.ram}B", "--disk", str(disk), "--disk-size", f"{setup.disk_size}B"]
    return tiers + split_flags(setup.serve_flags)


def split_flags(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"--serve-flags: {error}. Write them as in a shell") from None
