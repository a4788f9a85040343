"""A real model's time to first token from each tier, beside what the hardware allows."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvtier.errors import UserError
from kvtier.tools.bench import CHUNK_TOKENS, hardware
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import Comparison, finish
from kvtier.tools.bench.conversation import reuse
from kvtier.tools.bench.options import EngineName, Tiers, TiersSetup
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.results import Request, Run, first_token_times, summarise
from kvtier.tools.bench.sglang.engines import cpu_engine
from kvtier.tools.bench.systems import System
from kvtier.tools.bench.text import fresh_text
from kvtier.tools.harness.processes import together
from kvtier.tools.harness.vllm import BaseEngine, Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES_PER_TOKEN = 46_080  # K and V of 3 heads of 64 in 30 layers, in float32
SYSTEMS = ("no-cache", "kvtier", "lmcache-default", "lmcache-driven")
_QUIET_SECONDS = 0.2  # for the previous engine's threads to stop spinning


def run(workload: Tiers, setup: TiersSetup, remote: str | None) -> None:
    parts = _parts(workload, remote)
    with Comparison("tiers", workload, setup) as session:
        session.choose(SYSTEMS)
        _run_hardware(parts, remote, session)
        if "engine" in parts:
            _run_engines(workload, setup, session)


def run_own(workload: Tiers, setup: TiersSetup, remote: str | None, command: Command) -> None:
    """One system after another, as two engines do not fit one device."""

    async def measure(sized: Tiers, system: System, _: Client) -> AsyncIterator[Run]:
        if system.ranks > 1:
            # A device hit needs the rank that computed the prompt.
            session.headers["X-data-parallel-rank"] = "0"
        for run in await _take_turns(sized, [system], session):
            yield run

    if "parts" not in command.given:
        workload = replace(workload, parts="engine")
    parts = _parts(workload, remote)
    if "engine" not in parts:
        raise UserError("only the engine part runs a command: add it to --parts")
    with OwnComparison("tiers", workload, setup, command) as session:
        _run_hardware(parts, remote, session)
        session.compare(sizing.tiers, measure)


def _parts(workload: Tiers, remote: str | None) -> set[str]:
    parts = set(workload.parts.split(","))
    if not parts <= {"hardware", "engine"}:
        raise UserError(
            f"--parts takes hardware, engine or hardware,engine, not {workload.parts!r}"
        )
    if remote and "hardware" not in parts:
        raise UserError("--remote is measured by the hardware part: add that to --parts")
    return parts


def _run_hardware(parts: set[str], remote: str | None, session: Comparison) -> None:
    # The rest of the URL may hold a password.
    session.results.settings["remote"] = remote and remote.partition(":")[0]
    if "hardware" in parts:
        with session.disk_folder() as folder:
            figures = hardware.measure(folder, remote, session.progress)
        session.add(Run("kvtier", "hardware", figures))


def _run_engines(workload: Tiers, setup: TiersSetup, session: Comparison) -> None:
    def engine(
        name: str, log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
    ) -> BaseEngine:
        if setup.engine is EngineName.SGLANG:
            flags = ["--dtype", "float32", "--context-length", str(workload.prompt_tokens + 64)]
            flags += ["--max-total-tokens", str(setup.device // BYTES_PER_TOKEN)]
            return cpu_engine(MODEL, *flags, log=log, connector=connector, env=env)
        flags = ["--kv-cache-memory-bytes", str(setup.device)]
        flags += ["--max-model-len", str(workload.prompt_tokens + 64)]
        return Engine(MODEL, *flags, connector=connector, env=env, log=log)

    session.progress("measuring memcpy and fio")
    with session.disk_folder() as folder:
        disk_speed = hardware.fio_speed(folder, CHUNK_TOKENS * BYTES_PER_TOKEN)
    speeds = {"RAM": hardware.memcpy_speed(), "disk": disk_speed}
    session.progress("starting the engines")
    with (
        session.built(SYSTEMS, engine) as built,
        together(*(process for system in built for process in system.processes)),
    ):
        runs = asyncio.run(_take_turns(workload, list(built), session))
    # The first is without a connector, unless that was left out.
    device_hit = next(run.figures[0].value for run in runs if run.case == "device hit")
    for run in runs:
        if (speed := speeds.get(run.case)) and run.figures[0].samples:
            run.figures[0].limit = device_hit + _stored(workload) * BYTES_PER_TOKEN / speed
        session.add(run)


async def _take_turns(workload: Tiers, systems: list[System], session: Comparison) -> list[Run]:
    """A CPU's speed drifts by more than a load takes, so the systems take turns at each case."""
    prompt = fresh_text(workload.prompt_tokens)
    requests: dict[tuple[System, str], list[Request]] = defaultdict(list)
    counted: dict[tuple[System, str], Counter[str]] = defaultdict(Counter)
    async with AsyncExitStack() as stack:
        clients = {each: await stack.enter_async_context(session.client(each)) for each in systems}
        # Disk comes last: LMCache does not keep in RAM what it has read from there.
        in_memory, on_disk = ["device hit", "RAM"] * workload.repeats, ["disk"] * workload.repeats
        for case in ["cold", *in_memory, *on_disk]:
            for system, client in clients.items():
                if system.name == "no-cache" and case in ("RAM", "disk"):
                    continue
                if case == "RAM":
                    system.drop_device()
                elif case == "disk":
                    system.drop_to_disk()
                before, client.case = system.counters(), case
                await asyncio.sleep(_QUIET_SECONDS)
                request, _ = await client.ask(prompt)
                request.reusable_tokens = 0 if case == "cold" else _stored(workload)
                requests[system, case].append(request)
                system.settle()
                counted[system, case] += system.counters() - before
    runs = []
    for (system, case), made in requests.items():
        client = clients[system]
        client.case, client.requests = case, made
        figures = summarise("median time to first token", first_token_times(made)) + reuse(made)
        runs.append(finish(system, client, figures, counted[system, case]))
    return runs


def _stored(workload: Tiers) -> int:
    return (workload.prompt_tokens - 1) // CHUNK_TOKENS * CHUNK_TOKENS
