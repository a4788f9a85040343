"""An agent's long prefix has left the device, and many branches go on from it at once."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from kvtier.errors import UserError
from kvtier.tools.bench import CHUNK_TOKENS, hardware
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import ALL_SYSTEMS, Comparison, finish
from kvtier.tools.bench.options import FanOut, PacedSetup, positive_numbers
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.results import Figure, Run, first_token_times, summarise
from kvtier.tools.bench.systems import KVTier, System, paced_engines
from kvtier.tools.bench.text import fresh_text

_MOST_BRANCHES = 256


@dataclass(frozen=True)
class Case:
    tier: str
    kind: str  # samples are one request with `n`; subagents are a request each
    branches: int

    def __str__(self) -> str:
        return f"{self.branches} {self.kind} from {self.tier}"


def cases(workload: FanOut) -> list[Case]:
    counts = dict.fromkeys(positive_numbers(workload.branches, "--branches"))
    if not all(count.is_integer() and count <= _MOST_BRANCHES for count in counts):
        raise UserError(f"--branches takes whole numbers up to {_MOST_BRANCHES}, like 4,32")
    choices = itertools.product(("RAM", "disk"), ("samples", "subagents"), map(int, counts))
    return [Case(*choice) for choice in choices]


def run(workload: FanOut, setup: PacedSetup) -> None:
    chosen = cases(workload)
    own_tokens = workload.branch_tokens + workload.answer_len + CHUNK_TOKENS
    longest = workload.prompt_tokens + own_tokens
    total = longest + own_tokens * workload.repeats * sum(case.branches for case in chosen)

    async def measure(system: System, client: Client) -> AsyncIterator[Run]:
        floors = {run.case: run for run in session.results.runs if run.system == "floor"}
        async for case, result in _measure_cases(workload, system, client):
            floor = floors.get(result.case)
            read = read_seconds if case.tier == "disk" else 0
            if system.name == "kvtier" and floor and floor.figures[0].samples and read is not None:
                result.figures[0].limit = floor.figures[0].value + read
            yield result

    with Comparison("fan-out", workload, setup) as session:
        session.choose(ALL_SYSTEMS)
        read_seconds = _one_read(workload, setup, session)
        session.run(ALL_SYSTEMS, paced_engines(setup, session.scratch, longest, total), measure)


def run_own(workload: FanOut, setup: PacedSetup, command: Command) -> None:
    async def measure(sized: FanOut, system: System, client: Client) -> AsyncIterator[Run]:
        async for _, result in _measure_cases(sized, system, client):
            yield result

    with OwnComparison("fan-out", workload, setup, command) as session:
        session.compare(partial(sizing.fan_out, len(cases(workload))), measure)


def _one_read(workload: FanOut, setup: PacedSetup, session: Comparison) -> float | None:
    session.progress("measuring fio")
    with session.disk_folder() as folder:
        speed = hardware.fio_speed(folder, CHUNK_TOKENS * setup.bytes_per_token)
    if speed is None:
        session.note("kvtier has no limit from disk: that needs fio, and a disk with O_DIRECT")
        return None
    seconds = workload.prompt_tokens * setup.bytes_per_token / speed
    session.note(f"kvtier's limit is the floor, plus {seconds:.3f} s from disk: one read by fio")
    return seconds


async def _measure_cases(
    workload: FanOut, system: System, client: Client
) -> AsyncIterator[tuple[Case, Run]]:
    prefix = fresh_text(workload.prompt_tokens)
    client.begin("the shared prefix")
    await client.ask(prefix + fresh_text(1), measured=False)
    for case in cases(workload):
        yield case, await _measure(workload, case, prefix, system, client)


async def _measure(
    workload: FanOut, case: Case, prefix: str, system: System, client: Client
) -> Run:
    client.begin(str(case))
    times, computed, counted = [], [], Counter[str]()
    read_before = _bytes_read(system)
    for _ in range(workload.repeats):
        system.settle()
        if case.tier == "RAM":
            system.drop_device()
        else:
            system.drop_to_disk()
        before = system.counters()
        requests, samples = (1, case.branches) if case.kind == "samples" else (case.branches, 1)
        prompts = [prefix + fresh_text(workload.branch_tokens) for _ in range(requests)]
        asked = (client.ask(each, workload.answer_len, samples=samples) for each in prompts)
        answered = first_token_times(request for request, _ in await asyncio.gather(*asked))
        system.settle()
        tokens = system.counters() - before
        counted += tokens
        if len(answered) == requests:
            times.append(fmean(answered))
            computed.append(tokens["computed"])
    figures = summarise("mean time to first token", times)
    figures += summarise("prompt tokens computed", computed, max, unit="")
    if figures and isinstance(system, KVTier):
        read = (_bytes_read(system) - read_before) / workload.repeats
        figures.append(Figure("read from disk", read, "B", "lower"))
    return finish(system, client, figures, counted)


def _bytes_read(system: System) -> int:
    if not isinstance(system, KVTier):
        return 0
    return sum(queue.read_bytes for queue in system.server.disk().queues)
