"""A session that puts several systems through one workload, each in its turn."""

import asyncio
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.bench import lmcache, offloading, systems
from kvtier.tools.bench.client import Client, connect
from kvtier.tools.bench.options import EngineName, Setup, Target
from kvtier.tools.bench.results import Figure, Run, failed_requests
from kvtier.tools.bench.session import Session
from kvtier.tools.bench.sglang.engines import HICACHE_MODES
from kvtier.tools.bench.systems import STALL, EngineFactory, System
from kvtier.tools.bench.text import fresh_text
from kvtier.tools.harness.processes import together

Measure = Callable[[System, Client], AsyncIterator[Run]]
ALL_SYSTEMS = ("floor", "no-cache", "kvtier", *lmcache.MODES)
PEERS = frozenset({*lmcache.MODES, offloading.NAME, *HICACHE_MODES})
_DYING_SECONDS = 2


class Comparison(Session):
    """With a `target`, it measures that server and starts nothing."""

    def __init__(
        self, benchmark: str, workload: Any, setup: Setup, target: Target | None = None
    ) -> None:
        self.target = target or Target()
        _check_target(self.target, setup)
        super().__init__(benchmark, workload, setup)
        self.engine = getattr(setup, "engine", EngineName.VLLM)
        self.headers: dict[str, str] = {}
        self.request_fields: dict[str, object] = {}
        if self.target.base_url:
            self.results.paced = False
            self.results.settings = asdict(workload) | {"model": self.target.model}
            if self.target.api_key:
                self.headers["Authorization"] = f"Bearer {self.target.api_key}"

    def give_up(self, name: str, why: str) -> None:
        self.fail(f"{name} {why}")

    def check(self, system: System) -> None:
        """Called after each request, to raise if the run must not go on."""

    def choose(self, offered: Sequence[str]) -> list[str]:
        """The systems that --systems names, in the order offered; by default, all installed."""
        if self.engine is EngineName.SGLANG:
            offered = _for_sglang(offered, self.setup)
        missing = {} if find_spec("nixl") else {"nixl": "install nixl"}
        if "lmcache" not in self.results.versions:
            advice = "give the folder that holds its dist-info as --lmcache-path"
            missing |= dict.fromkeys(lmcache.MODES, advice)
        if self.setup.systems is None and not self.setup.lmcache_path:
            return [name for name in offered if name not in missing]
        chosen: set[str] = set()
        words = offered if self.setup.systems is None else self.setup.systems.split(",")
        for word in (each.strip().lower() for each in words):
            names = [n for n in offered if n == word or (word == "lmcache" and n in lmcache.MODES)]
            if not names:
                raise UserError(f"no system {word!r} here: choose from {', '.join(offered)}")
            if names[0] in missing:
                raise UserError(f"{word} is not installed: {missing[names[0]]}")
            chosen.update(names)
        return [name for name in offered if name in chosen]

    def run(self, offered: Sequence[str], make_engine: EngineFactory, measure: Measure) -> None:
        if self.target.base_url and self.target.model:
            server = System("server", self.target.base_url, self.target.model)
            asyncio.run(self._measure(server, measure))
            return
        with self.built(offered, make_engine) as built:
            for system, disk in built.items():
                self._run_system(system, measure)
                shutil.rmtree(disk)

    @contextmanager
    def built(
        self, offered: Sequence[str], make_engine: EngineFactory
    ) -> Iterator[dict[System, Path]]:
        """All at once, so that a bad setting shows before any system has taken its minutes."""
        names = self.choose(offered)
        self.check_disk(names)
        with ExitStack() as folders:
            disks = {name: folders.enter_context(self.disk_folder()) for name in names}
            yield {self.build(name, make_engine, disk): disk for name, disk in disks.items()}

    def check_disk(self, names: Sequence[str]) -> None:
        free = shutil.disk_usage(self.setup.disk_dir).free
        if {"kvtier", *PEERS} & set(names) and free < self.setup.disk_size:
            raise UserError(
                f"{self.setup.disk_dir} has only {format_size(free)} free: "
                "lower --disk-size or choose another --disk-dir"
            )

    def build(self, name: str, make_engine: EngineFactory, disk: Path) -> System:
        system = self._assemble(name, make_engine, disk)
        for process in system.processes:
            self._exit.callback(process.stop)  # a signal may come just as it is to be stopped
        return system

    def _assemble(self, name: str, make_engine: EngineFactory, disk: Path) -> System:
        return systems.build(name, self.setup, make_engine, self.socket, disk, self.logs)

    @asynccontextmanager
    async def client(self, system: System) -> AsyncIterator[Client]:
        def progress(text: str) -> None:
            self.check(system)
            self.progress(f"{system.name}, {text}")

        async with connect(self.setup.timeout, self.headers) as http:
            client = Client(http, system.url, system.model, progress, self.request_fields)
            client.begin("warm-up")
            first, _ = await client.ask(fresh_text(16))
            if first.error:
                error = self._one_line(first.error)
                raise UserError(f"{system.name} failed its first request: {error}")
            yield client

    def _run_system(self, system: System, measure: Measure) -> None:
        self.say(f"Starting {system.name}")
        self.progress(f"{system.name}: waiting for its processes")
        try:
            with together(*system.processes):
                system.wait_until_connected()
                self.measure(system, measure)
        except (UserError, OSError) as error:
            self.give_up(system.name, f"did not finish: {error}")

    def measure(self, system: System, measure: Measure) -> None:
        try:
            asyncio.run(self._measure(system, measure))
            for process in system.processes:
                process.check_alive()
        except (UserError, OSError) as error:
            self.give_up(system.name, f"did not finish: {_cause(error, system)}")

    async def _measure(self, system: System, measure: Measure) -> None:
        async with self.client(system) as client:
            async for run in measure(system, client):
                self.add(run)


def finish(
    system: System, client: Client, figures: list[Figure], counted: Counter[str], seconds: float = 0
) -> Run:
    """The client's run. `counted` is the growth of the system's counters over `seconds`."""
    if seconds and isinstance(system, systems.KVTier):
        stalled = 100 * counted[STALL] / 1000 / seconds
        figures = [*figures, Figure("engine idle for KV", stalled, "%", "lower", noise=1)]
    sources = {source: float(count) for source, count in counted.items() if source != STALL}
    if not system.engines:
        told = [r for r in client.requests if r.measured and r.cached_tokens is not None]
        cached = sum(request.cached_tokens or 0 for request in told)
        if told:
            sources = {"cached": cached, "computed": sum(r.prompt_tokens for r in told) - cached}
    figures = [*figures, failed_requests(client.requests)]
    return Run(system.name, client.case, figures, client.requests, sources)


def _cause(error: Exception, system: System) -> Exception:
    """A dying process drops its connections a moment before it has a status to tell."""
    if isinstance(error, OSError):
        time.sleep(_DYING_SECONDS)
        try:
            for process in system.processes:
                process.check_alive()
        except UserError as death:
            return death
    return error


def _for_sglang(offered: Sequence[str], setup: Setup) -> list[str]:
    """Its own cache takes the place of vLLM's peers."""
    if setup.lmcache_path:
        raise UserError("LMCache is measured with vLLM only: leave out --lmcache-path")
    others = [name for name in offered if name not in PEERS]
    return [*others, *HICACHE_MODES] if PEERS & set(offered) else others


def _check_target(target: Target, setup: Setup) -> None:
    if bool(target.base_url) != bool(target.model):
        raise UserError("--base-url and --model go together: give both or neither")
    if target.base_url and not target.base_url.startswith(("http://", "https://")):
        raise UserError("--base-url must start with http:// or https://")
    if target.base_url and setup.systems:
        raise UserError("--base-url measures one running server: leave out --systems")
