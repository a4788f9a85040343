"""A long cold prompt holds the engine while five requests with prefixes on disk queue behind it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from kvtier.bench.client import Client
from kvtier.bench.conversation import reuse
from kvtier.bench.options import Backlog, PacedSetup, Target
from kvtier.bench.results import Request, Run, summarise
from kvtier.bench.session import ALL_SYSTEMS, Session, finish
from kvtier.bench.systems import System, paced_engines
from kvtier.bench.text import fresh_text

# Seconds until it is sent, its tokens, and how many of them are on disk only.
REQUESTS = [
    (0.00, 44_166, 0),
    (0.30, 69_849, 55_808),
    (0.32, 25_058, 512),
    (0.34, 72_925, 45_056),
    (0.36, 30_049, 23_040),
    (0.38, 11_912, 512),
]


def run(workload: Backlog, setup: PacedSetup, target: Target) -> None:
    async def measure(system: System, client: Client) -> AsyncIterator[Run]:
        client.begin("backlog")
        times, seconds, counted = [], 0.0, Counter[str]()
        for _ in range(workload.repeats):
            prompts = await _prepare(system, client)
            before, start = system.counters(), client.now()
            requests = await asyncio.gather(*(_send(client, *prompt) for prompt in prompts))
            elapsed = client.now() - start
            seconds += elapsed
            counted += system.counters() - before
            if not any(request.error for request in requests):
                times.append(elapsed)
        figures = summarise("median time to answer all", times) + reuse(client.requests)
        yield finish(system, client, figures if times else [], counted, seconds)

    lengths = [tokens for _, tokens, _ in REQUESTS]
    with Session("backlog", workload, setup, target) as session:
        engines = paced_engines(setup, session.scratch, max(lengths) + 1, sum(lengths))
        session.run(ALL_SYSTEMS, engines, measure)


async def _prepare(system: System, client: Client) -> list[tuple[float, str, int]]:
    prompts = []
    for delay, tokens, stored in REQUESTS:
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
