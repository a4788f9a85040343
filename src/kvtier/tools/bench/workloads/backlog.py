"""A long cold prompt holds the engine while five requests with prefixes on disk queue behind it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Set
from dataclasses import dataclass
from functools import partial

from kvtier.errors import UserError
from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import ALL_SYSTEMS, Comparison, finish
from kvtier.tools.bench.conversation import reuse
from kvtier.tools.bench.facts import Pace, Shape
from kvtier.tools.bench.options import Backlog, PacedSetup, Target
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.results import Request, Run, summarise
from kvtier.tools.bench.systems import System, paced_engines
from kvtier.tools.bench.text import fresh_text

# Seconds until it is sent, its tokens, and how many of them are on disk only.
REQUESTS = [
    (0.00, 44_166, 0),
    (0.30, 69_849, 55_808),
    (0.32, 25_058, 512),
    (0.34, 72_925, 45_056),
    (0.36, 30_049, 23_040),
    (0.38, 11_912, 512),
]
_LONGEST = max(tokens for _, tokens, _ in REQUESTS)
_SHORTEST_SCALE = 0.015  # below it, the three long prefixes are less than a chunk each
_COLD_SECONDS = 2  # that the paced engine takes for the first request


@dataclass
class Scaled(Backlog):
    """The same requests, made shorter for an engine that cannot hold them."""

    longest_prompt: int = _LONGEST

    def requests(self) -> list[tuple[float, int, int]]:
        scale, chunk = self.longest_prompt / _LONGEST, CHUNK_TOKENS
        return [
            (delay, round(tokens * scale), int(stored * scale) // chunk * chunk)
            for delay, tokens, stored in REQUESTS
        ]


def run(workload: Backlog, setup: PacedSetup, target: Target) -> None:
    lengths = [tokens for _, tokens, _ in REQUESTS]
    with Comparison("backlog", workload, setup, target) as session:
        engines = paced_engines(setup, session.scratch, max(lengths) + 1, sum(lengths))
        session.run(ALL_SYSTEMS, engines, partial(_measure, 1, Scaled(workload.repeats)))


def run_own(workload: Backlog, setup: PacedSetup, command: Command) -> None:
    def measure(sized: Backlog, system: System, client: Client) -> AsyncIterator[Run]:
        assert isinstance(sized, Scaled)
        # The others must arrive while the first still holds the engine.
        haste = min(1, session.pace.seconds(sized.requests()[0][1]) / _COLD_SECONDS)
        return _measure(haste, sized, system, client)

    with OwnComparison("backlog", workload, setup, command) as session:
        session.compare(size, measure)


def size(asked: Backlog, _given: Set[str], shape: Shape, pace: Pace) -> sizing.Sized[Backlog]:
    longest = int(sizing.room(shape, _LONGEST) / pace.tokens_per_word)
    if longest < _SHORTEST_SCALE * _LONGEST:
        raise UserError(f"prompts of {longest:,} tokens are too short to cache: {sizing.MORE_ROOM}")
    scaled = Scaled(asked.repeats, longest)
    seconds = asked.repeats * sum(pace.seconds(tokens) for _, tokens, _ in scaled.requests())
    return sizing.Sized(scaled, seconds, [f"The longest prompt has {longest:,} tokens"])


async def _measure(
    haste: float, workload: Scaled, system: System, client: Client
) -> AsyncIterator[Run]:
    client.begin("backlog")
    times, seconds, counted = [], 0.0, Counter[str]()
    for _ in range(workload.repeats):
        prompts = await _prepare(workload, system, client)
        before, start = system.counters(), client.now()
        sent = (_send(client, haste * delay, text, stored) for delay, text, stored in prompts)
        requests = await asyncio.gather(*sent)
        elapsed = client.now() - start
        seconds += elapsed
        counted += system.counters() - before
        if not any(request.error for request in requests):
            times.append(elapsed)
    figures = summarise("median time to answer all", times) + reuse(client.requests)
    yield finish(system, client, figures if times else [], counted, seconds)


async def _prepare(
    workload: Scaled, system: System, client: Client
) -> list[tuple[float, str, int]]:
    prompts = []
    for delay, tokens, stored in workload.requests():
        prefix = fresh_text(stored)
        if stored and system.name != "no-cache":
            await client.ask(prefix + fresh_text(1), measured=False)
        prompts.append((delay, prefix + fresh_text(tokens - stored), stored))
    system.drop_to_disk()
    return prompts


async def _send(client: Client, delay: float, prompt: str, stored: int) -> Request:
    await asyncio.sleep(delay)
    request, _ = await client.ask(prompt)
    request.reusable_tokens = stored
    return request
