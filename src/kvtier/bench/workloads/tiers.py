"""A real model's time to first token from each tier, beside what the hardware allows."""

from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

from kvtier.bench import hardware
from kvtier.bench.client import Client
from kvtier.bench.conversation import reuse
from kvtier.bench.options import Tiers, TiersSetup
from kvtier.bench.processes import Engine
from kvtier.bench.results import Run, first_token_times, summarise
from kvtier.bench.session import Session, finish
from kvtier.bench.systems import System
from kvtier.bench.text import fresh_text
from kvtier.errors import UserError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES_PER_TOKEN = 46_080  # K and V of 3 heads of 64 in 30 layers, in float32
CHUNK_TOKENS = 256
SYSTEMS = ("no-cache", "kvtier", "lmcache-default", "lmcache-driven")


def run(workload: Tiers, setup: TiersSetup, remote: str | None) -> None:
    parts = set(workload.parts.split(","))
    if not parts <= {"hardware", "engine"}:
        raise UserError(
            f"--parts takes hardware, engine or hardware,engine, not {workload.parts!r}"
        )
    if remote and "hardware" not in parts:
        raise UserError("--remote is measured by the hardware part: add that to --parts")
    with Session("tiers", workload, setup) as session:
        session.choose(SYSTEMS)
        # The rest of the URL may hold a password.
        session.results.settings["remote"] = remote and remote.partition(":")[0]
        if "hardware" in parts:
            with session.disk_folder() as folder:
                figures = hardware.measure(Path(folder), remote, session.progress)
            session.add(Run("kvtier", "hardware", figures))
        if "engine" in parts:
            _run_engines(workload, setup, session)


def _run_engines(workload: Tiers, setup: TiersSetup, session: Session) -> None:
    prompt = fresh_text(workload.prompt_tokens)
    stored_tokens = (workload.prompt_tokens - 1) // CHUNK_TOKENS * CHUNK_TOKENS
    chunk_bytes = CHUNK_TOKENS * BYTES_PER_TOKEN
    session.progress("measuring memcpy and fio")
    with session.disk_folder() as folder:
        speeds = {
            "RAM": hardware.memcpy_speed(),
            "disk": hardware.fio_speed(Path(folder), chunk_bytes),
        }
    device_hits: list[float] = []  # the first is without a connector, unless that was left out

    def engine(
        name: str, log: Path, connector: Mapping[str, Any] | None, env: Mapping[str, str]
    ) -> Engine:
        flags = ["--kv-cache-memory-bytes", str(setup.device)]
        flags += ["--max-model-len", str(workload.prompt_tokens + 64)]
        return Engine(MODEL, *flags, connector=connector, env=env, log=log)

    async def measure(system: System, client: Client) -> AsyncIterator[Run]:
        cases: dict[str, Callable[[], None]] = {"cold": lambda: None, "device hit": lambda: None}
        if system.name != "no-cache":
            cases |= {"RAM": system.drop_device, "disk": system.drop_to_disk}
        for case, prepare in cases.items():
            system.settle()
            before = system.counters()
            client.begin(case)
            for _ in range(1 if case == "cold" else workload.repeats):
                prepare()
                request, _answer = await client.ask(prompt)
                request.reusable_tokens = 0 if case == "cold" else stored_tokens
            figures = summarise("median time to first token", first_token_times(client.requests))
            if figures and case == "device hit":
                device_hits.append(figures[0].value)
            if figures and device_hits and (speed := speeds.get(case)):
                figures[0].limit = device_hits[0] + stored_tokens * BYTES_PER_TOKEN / speed
            figures += reuse(client.requests)
            yield finish(system, client, figures, system.counters() - before)

    session.run(SYSTEMS, engine, measure)
