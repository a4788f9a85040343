"""Runs the user's command once for each system, on a workload sized from the first."""

import asyncio
import shutil
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic

from kvtier.backends.pool import affordable_size
from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.bench import lmcache, offloading, systems
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import PEERS, Comparison
from kvtier.tools.bench.facts import Pace, Shape
from kvtier.tools.bench.options import EngineName, Setup
from kvtier.tools.bench.own import probe
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.engine import own_engines
from kvtier.tools.bench.own.sizing import Sized, W, flag_name
from kvtier.tools.bench.results import Run
from kvtier.tools.bench.sglang.engines import HICACHE_MODES
from kvtier.tools.bench.systems import EngineFactory, System
from kvtier.tools.harness.processes import together
from kvtier.tools.sglang_command import starts_sglang

Size = Callable[[W, Set[str], Shape, Pace], Sized[W]]
Measure = Callable[[W, System, Client], AsyncIterator[Run]]
_VLLM_PEERS = (*lmcache.MODES, offloading.NAME)
_FIRST_START_SECONDS = 4 * 3600  # it may download and compile the model
_RESTART_SECONDS = 180  # about the most, once that is done
_LONG_SECONDS = 3600
_SAME_DEVICE = 0.05
_SHARED_MEMORY = "/dev/shm"


class OwnComparison(Comparison, Generic[W]):
    """`no_peers` says why, if the workload cannot be run on them."""

    shape: Shape
    pace: Pace

    def __init__(
        self, benchmark: str, workload: W, setup: Setup, command: Command, no_peers: str = ""
    ) -> None:
        super().__init__(benchmark, workload, _with_tier_sizes(setup, command.given))
        self._workload, self._command, self._no_peers = workload, command, no_peers
        if starts_sglang(command.words):
            self.engine = self.results.settings["engine"] = EngineName.SGLANG
        self._names = self.choose(("no-cache", "kvtier", *(() if no_peers else _VLLM_PEERS)))
        self.check_disk(self._names)
        _check_serve_flags(setup.serve_flags)
        self._device = setup.device if "device" in command.given else None
        if self._device == 0:
            raise UserError("--device is a size, like 10GB. Choose GPUs with CUDA_VISIBLE_DEVICES")
        self._start_seconds = 0.0
        self.results.paced = False
        for name in ("prefill_speed", "bytes_per_token", "shape"):
            self.results.settings.pop(name, None)
        self.results.settings |= {"device": self._device, "command": command.shown}
        # Every system then does the same work, and an answer's text has all of its tokens.
        self.request_fields = {"ignore_eos": True, "skip_special_tokens": False}
        if command.api_key:
            self.headers = {"Authorization": f"Bearer {command.api_key}"}

    def compare(self, size: Size[W], measure: Measure[W]) -> None:
        names = self._names
        # A peer's configuration depends on the engine's shape, so no peer can come first.
        first = "no-cache" if names[0] in PEERS else names[0]
        with ExitStack() as running:
            try:
                system = running.enter_context(self._started(first))
                asyncio.run(self._learn(system))
            except (UserError, OSError) as error:
                raise UserError(self.hide_secrets(f"{first} did not start: {error}")) from None
            names = self._able_to_run(names)
            sized = size(self._workload, self._command.given, self.shape, self.pace)
            self._announce(sized, len(names))
            self._note_shared_memory(names)
            measure_sized = partial(measure, sized.workload)
            if first in names:
                self.measure(system, measure_sized)
        for name in names:
            if name != first:
                with ExitStack() as running:
                    if later := self._start_later(name, running):
                        self.measure(later, measure_sized)

    def measure(
        self, system: System, measure: Callable[[System, Client], AsyncIterator[Run]]
    ) -> None:
        super().measure(system, measure)
        with suppress(OSError):
            if isinstance(system, systems.KVTier) and system.has_lost_hits():
                self.note(
                    "The RAM and disk did not hold the workload, so the caches lost hits: "
                    "raise --ram or --disk-size, or lower --device"
                )

    def give_up(self, name: str, why: str) -> None:
        if name in PEERS and self.setup.systems is None:
            self.note(f"{name} was left out, as it {why}")
        else:
            super().give_up(name, why)

    def check(self, system: System) -> None:
        # A run may be hours long, so it does not go on asking an engine that has died.
        for process in system.processes:
            process.check_alive()
        if isinstance(system, systems.Offloading):
            system.check_quota()

    def hide_secrets(self, text: str) -> str:
        return self._command.hide_secrets(text)

    def _assemble(self, name: str, make_engine: EngineFactory, disk: Path) -> System:
        shape = self.shape if name in PEERS else None  # which is unknown at the first start
        return systems.build(name, self.setup, make_engine, self.socket, disk, self.logs, shape)

    @contextmanager
    def _started(self, name: str) -> Iterator[System]:
        # The model's files and kernels are cached after the first start.
        timeout = 600 + 3 * self._start_seconds if self._start_seconds else _FIRST_START_SECONDS
        with self.disk_folder() as disk:
            engines = own_engines(self._command, self._device, self.scratch)
            system = self.build(name, engines, disk)
            [engine] = system.engines
            self.say(f"Starting {name}, with its log in {engine.log}")
            self.progress(f"{name}: waiting for its processes")
            began = time.monotonic()
            with together(*system.processes, timeout=timeout):
                self._start_seconds = self._start_seconds or time.monotonic() - began
                system.model, _ = probe.served_model(engine)
                yield system

    async def _learn(self, system: System) -> None:
        self.progress(f"{system.name}: measuring the engine")
        self.shape, names = probe.describe(system.engines[0])
        if "gpu" in names:
            self.results.machine["gpu"] = names.pop("gpu")
        self.results.versions |= names
        system.ranks = self.shape.ranks
        system.wait_until_connected()
        async with self.client(system) as client:
            self.pace = await probe.measure_pace(client, self.shape)

    def _start_later(self, name: str, running: ExitStack) -> System | None:
        try:
            system = running.enter_context(self._started(name))
            system.ranks = self.shape.ranks
            system.wait_until_connected()
            asyncio.run(self._warm_up(system))
            self._note_differences(system)
        except (UserError, OSError) as error:
            self.give_up(name, f"did not start: {error}")
            return None
        return system

    async def _warm_up(self, system: System) -> None:
        async with self.client(system) as client:
            await probe.warm_up(client, self.shape)

    def _note_differences(self, system: System) -> None:
        tokens, first = probe.device_tokens(system.engines[0]), self.shape.device_tokens
        if abs(tokens - first) > _SAME_DEVICE * first:
            self.note(f"With {system.name} the device holds {tokens:,} tokens, not {first:,}")
        if system.name == offloading.NAME:
            self.note("vLLM's offloading has no disk quota, so it never evicts from disk")

    def _note_shared_memory(self, names: list[str]) -> None:
        free = shutil.disk_usage(_SHARED_MEMORY).free
        if set(_VLLM_PEERS) & set(names) and free < self.setup.ram:
            self.note(
                f"{_SHARED_MEMORY} has only {format_size(free)} free, less than --ram, so the "
                "peers may not start or may take a slower way: enlarge it (docker run --shm-size)"
            )

    def _able_to_run(self, names: list[str]) -> list[str]:
        """Also says which peers are left out, and why."""
        if self.engine is EngineName.SGLANG:
            return self._able_to_run_on_sglang(names)
        if self._no_peers:
            self.note(f"LMCache and vLLM's offloading were left out: {self._no_peers}")
            return names
        if "lmcache" not in self.results.versions:
            self.note("LMCache was left out: install it, or give its folder as --lmcache-path")
        elif not lmcache.MODES.keys() & set(names):
            self.note("LMCache was left out: --systems does not name it")
        if self.shape.on_cpu:
            named = self.setup.systems and offloading.NAME in names
            tell = self.fail if named else self.note
            tell("vLLM's offloading was left out: it needs a GPU, and this engine runs on a CPU")
            return [name for name in names if name != offloading.NAME]
        if offloading.NAME not in names:
            self.note("vLLM's offloading was left out: --systems does not name it")
        return names

    def _able_to_run_on_sglang(self, names: list[str]) -> list[str]:
        left_out = "SGLang's hierarchical cache was left out"
        if not HICACHE_MODES.keys() & set(names):
            self.note(f"{left_out}: {self._no_peers or '--systems does not name it'}")
        elif self.shape.on_cpu:
            tell = self.fail if self.setup.systems else self.note
            tell(f"{left_out}: it needs a GPU, and this engine runs on a CPU")
            return [name for name in names if name not in HICACHE_MODES]
        return names

    def _announce(self, sized: Sized[Any], count: int) -> None:
        shape, values = self.shape, asdict(sized.workload)
        self.results.settings |= values
        names = [name for name in vars(self._workload) if values[name] is not None]
        flags = [f"{flag_name(name)} {values[name]}" for name in names]
        flags += [f"--ram {_typed(self.setup.ram)}", f"--disk-size {_typed(self.setup.disk_size)}"]
        if self._device:
            flags.append(f"--device {_typed(self._device)}")
        on_each = f" on each of {shape.ranks} ranks" if shape.ranks > 1 else ""
        self.note(
            f"The engine takes {shape.max_tokens:,} tokens in a request, holds "
            f"{shape.device_tokens:,} on the device, and computes {self.pace.prefill_speed:,.0f} "
            f"a second{on_each}"
        )
        self.note(f"Every system gets {' '.join(flags)}")
        self.note(f"The disk tiers are in {self.setup.disk_dir}: --disk-dir names another folder")
        for note in sized.notes:
            self.note(note)
        restart = min(self._start_seconds, _RESTART_SECONDS)
        seconds = count * sized.seconds + max(0, count - 1) * restart
        self.say(f"This should take about {max(1, round(seconds / 60))} more minute(s)")
        if seconds > _LONG_SECONDS:
            self.say("To shorten it, make the device smaller with --device, or pick --systems")


def _check_serve_flags(flags: str) -> None:
    """A misspelt flag shows now, and not after the first system has taken its minutes."""
    if words := systems.split_flags(flags):
        command = [sys.executable, "-m", "kvtier", "serve", *words, "--help"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"--serve-flags: {done.stderr.strip().splitlines()[-1]}")


def _with_tier_sizes(setup: Setup, given: Set[str]) -> Setup:
    """kvtier's own defaults, taken once so that every cache gets the same."""
    ram = affordable_size(setup.ram) if "ram" in given else _rounded(affordable_size(None))
    half = shutil.disk_usage(setup.disk_dir).free // 2
    return replace(
        setup, ram=ram, disk_size=setup.disk_size if "disk_size" in given else _rounded(half)
    )


def _rounded(size: int) -> int:
    return int(float(f"{size:.2g}"))


def _typed(size: int) -> str:
    """Exactly, so that the same flags give results that `bench compare` accepts."""
    return format_size(size).replace(" ", "") if size == float(f"{size:.3g}") else f"{size}B"
