"""One benchmark command: run each system in turn, show progress and keep the results saved."""

import asyncio
import os
import platform
import re
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import aiohttp
from rich.console import Console
from rich.text import Text

from kvtier import __version__
from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.settings.sizes import format_size
from kvtier.tools.bench import lmcache, offloading, report, systems
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.facts import Shape
from kvtier.tools.bench.options import EngineName, PacedSetup, Setup, SoakSetup, Target
from kvtier.tools.bench.results import FAILED, Figure, Results, Run, save
from kvtier.tools.bench.sglang.engines import HICACHE_MODES
from kvtier.tools.bench.systems import STALL, EngineFactory, System
from kvtier.tools.bench.text import fresh_text
from kvtier.tools.harness import interrupts
from kvtier.tools.harness.processes import together

Measure = Callable[[System, Client], AsyncIterator[Run]]
ALL_SYSTEMS = ("floor", "no-cache", "kvtier", *lmcache.MODES)
_DYING_SECONDS = 2
_NOT_SETTINGS = ("systems", "output", "disk_dir", "lmcache_path")
_SECRET_FLAG = re.compile(r"""(--remote|--http-token)[= ]+("[^"]*"|'[^']*'|\S+)""")
_PACKAGES = ("vllm", "sglang", "torch", "nixl", "vllm-router")


class Session:
    def __init__(
        self, benchmark: str, workload: Any, setup: Setup, target: Target | None = None
    ) -> None:
        self.setup, self.target = setup, target or Target()
        self.engine = getattr(setup, "engine", EngineName.VLLM)
        _check_target(self.target, setup)
        own = {name: value for name, value in asdict(setup).items() if name not in _NOT_SETTINGS}
        own["serve_flags"] = _SECRET_FLAG.sub(r"\1 (set)", setup.serve_flags)
        self.results = Results(
            benchmark,
            paced=isinstance(setup, PacedSetup | SoakSetup) and not self.target.base_url,
            settings=asdict(workload)
            | ({"model": self.target.model} if self.target.model else own),
            machine=_machine(),
            versions=_versions(setup),
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        )
        self.output = setup.output or Path("bench-results", time.strftime(f"{benchmark}-%F-%H%M%S"))
        self._console = Console(markup=False, highlight=False, soft_wrap=True)
        self._status = self._console.status("")
        self._last_line = 0.0
        key = self.target.base_url and self.target.api_key
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.request_fields: dict[str, object] = {}

    def __enter__(self) -> Self:
        try:
            self.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write results: {error}. Choose another --output") from None
        self._exit = ExitStack()
        self._signals = ExitStack()
        self._signals.enter_context(interrupts.ending_on_signals())
        # A socket's path must be short, which one under TMPDIR may not be.
        self.scratch = Path(self._exit.enter_context(TemporaryDirectory(None, "kvtier-", "/tmp")))
        self._status.start()
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        with self._signals, interrupts.held():
            if interrupts.caught():
                self.results.notes.append("The run was interrupted: these are the results so far")
            with self._exit:
                if self.results.runs:
                    self._save(with_charts=True)  # they are slow to draw, so only now
            with suppress(OSError):  # after SIGHUP there may be no terminal to write to
                self._status.stop()
                if self.results.runs:
                    self._sum_up()
        failed = [r.error for run in self.results.runs for r in run.requests if r.error]
        problems = [f"{len(failed)} requests failed, the first with {failed[0]}"] if failed else []
        if not raised and (problems := problems + self.results.errors):
            raise UserError("\n".join(problems))

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def note(self, text: str) -> None:
        self.results.notes.append(printable(self.hide_secrets(text)))
        self.say(self.results.notes[-1])

    def fail(self, text: str) -> None:
        """The command will fail, but the other systems' figures are still worth having."""
        self.results.errors.append(printable(self.hide_secrets(text)))
        self.say(self.results.errors[-1])
        self._save()

    def give_up(self, name: str, why: str) -> None:
        self.fail(f"{name} {why}")

    def check(self, system: System) -> None:
        """Called after each request, to raise if the run must not go on."""

    def hide_secrets(self, text: str) -> str:
        return text

    def _one_line(self, error: str) -> str:
        return printable(self.hide_secrets(error), keep="")

    def progress(self, text: str) -> None:
        """A live line on a terminal, and a line every ten seconds in a log."""
        interrupts.check()
        self._status.update(Text(printable(text)))
        if not self._console.is_terminal and time.monotonic() > self._last_line + 10:
            self._last_line = time.monotonic()
            self.say(text)

    def add(self, run: Run) -> None:
        for request in run.requests:
            request.error = request.error and self._one_line(request.error)
        run.sources = {self._one_line(source): count for source, count in run.sources.items()}
        self.results.runs.append(run)
        self.say(f"{run.system}, {run.case}" + " (paced)" * self.results.paced)
        for figure in run.figures:
            self.say(f"  {figure.name}: {figure.show()}  {figure.show_limit()}".rstrip())
        if run.sources:
            counts = ", ".join(f"{source} {count:,.0f}" for source, count in run.sources.items())
            self.say(f"  tokens by source: {counts}")
        self._save()

    def disk_folder(self) -> TemporaryDirectory[str]:
        with interrupts.held():
            folder = TemporaryDirectory(prefix="kvtier-bench-", dir=self.setup.disk_dir.resolve())
            self._exit.callback(folder.cleanup)  # a signal may cut its own removal short
        return folder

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

    def run(
        self,
        offered: Sequence[str],
        make_engine: EngineFactory,
        measure: Measure,
        disaggregated: bool = False,
    ) -> None:
        if self.target.base_url and self.target.model:
            server = System("server", self.target.base_url, self.target.model)
            asyncio.run(self._measure(server, measure))
            return
        with self.built(offered, make_engine, disaggregated) as built:
            for system, disk in built.items():
                self._run_system(system, measure)
                shutil.rmtree(disk)

    @contextmanager
    def built(
        self, offered: Sequence[str], make_engine: EngineFactory, disaggregated: bool = False
    ) -> Iterator[dict[System, Path]]:
        """All at once, so that a bad setting shows before any system has taken its minutes."""
        names = self.choose(offered)
        self.check_disk(names)
        with ExitStack() as folders:
            disks = {name: folders.enter_context(self.disk_folder()) for name in names}
            yield {
                self.build(name, make_engine, disk, disaggregated): Path(disk)
                for name, disk in disks.items()
            }

    def check_disk(self, names: Sequence[str]) -> None:
        free = shutil.disk_usage(self.setup.disk_dir).free
        if {"kvtier", *lmcache.MODES, offloading.NAME, *HICACHE_MODES} & set(names) and (
            free < self.setup.disk_size
        ):
            raise UserError(
                f"{self.setup.disk_dir} has only {format_size(free)} free: "
                "lower --disk-size or choose another --disk-dir"
            )

    def build(
        self,
        name: str,
        make_engine: EngineFactory,
        disk: str,
        disaggregated: bool = False,
        shape: Shape | None = None,
    ) -> System:
        system = systems.build(
            name,
            self.setup,
            make_engine,
            disaggregated=disaggregated,
            socket=self.scratch / "kvtier.sock",
            disk=Path(disk),
            logs=self.output / "logs",
            shape=shape,
        )
        for process in system.processes:
            self._exit.callback(process.stop)  # a signal may come just as it is to be stopped
        return system

    @asynccontextmanager
    async def client(self, system: System) -> AsyncIterator[Client]:
        def progress(text: str) -> None:
            self.check(system)
            self.progress(f"{system.name}, {text}")

        async with aiohttp.ClientSession(
            # A connection each: no request queues here, or meets one that the server is closing.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self.setup.timeout),
            headers=self.headers,
        ) as http:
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

    def _sum_up(self) -> None:
        notes = [note.partition("\n")[0] for note in self.results.notes]
        self.say("\n".join(["", self.results.title, *report.summary(self.results), *notes]))
        self.say(f"Results are in {self.output}: open report.html")
        if not report.can_plot():
            self.say(report.NO_CHARTS)

    def _save(self, with_charts: bool = False) -> None:
        save(self.results, self.output)
        report.write(self.results, self.output, with_charts)


def finish(
    system: System, client: Client, figures: list[Figure], counted: Counter[str], seconds: float = 0
) -> Run:
    """The client's run. `counted` is the growth of the system's counters over `seconds`."""
    if seconds and isinstance(system, systems.KVTier):
        stalled = 100 * counted[STALL] / 1000 / seconds
        figures = [*figures, Figure("engine idle for KV", stalled, "%", "lower", noise=1)]
    failed = Figure(FAILED, sum(bool(request.error) for request in client.requests), "", "lower")
    sources = {source: float(count) for source, count in counted.items() if source != STALL}
    if not system.engines:
        told = [r for r in client.requests if r.measured and r.cached_tokens is not None]
        cached = sum(request.cached_tokens or 0 for request in told)
        if told:
            sources = {"cached": cached, "computed": sum(r.prompt_tokens for r in told) - cached}
    return Run(system.name, client.case, [*figures, failed], client.requests, sources)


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
    peers = {*lmcache.MODES, offloading.NAME, *HICACHE_MODES}
    others = [name for name in offered if name not in peers]
    return [*others, *HICACHE_MODES] if peers & set(offered) else others


def _check_target(target: Target, setup: Setup) -> None:
    if bool(target.base_url) != bool(target.model):
        raise UserError("--base-url and --model go together: give both or neither")
    if target.base_url and not target.base_url.startswith(("http://", "https://")):
        raise UserError("--base-url must start with http:// or https://")
    if target.base_url and setup.systems:
        raise UserError("--base-url measures one running server: leave out --systems")


def _versions(setup: Setup) -> dict[str, str]:
    versions = {"kvtier": __version__, "python": platform.python_version()}
    versions |= {name: found.version for name in _PACKAGES for found in distributions(name=name)}
    peer = lmcache.version(setup.lmcache_path)
    return versions | ({"lmcache": peer} if peer else {})


def _machine() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpu": next(models, platform.machine()),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory / 2**30:.0f} GiB",
    }
