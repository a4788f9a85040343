"""What a cache costs when it never hits: throughput on prompts that are all new."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import Comparison, finish
from kvtier.tools.bench.options import EngineName, NoReuse, PacedSetup
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.results import Run, first_token_times, summarise
from kvtier.tools.bench.sglang.engines import HICACHE_MODES
from kvtier.tools.bench.systems import System, paced_engines
from kvtier.tools.bench.text import fresh_text

_QUIET_SECONDS = 0.2  # for the previous request's stores


def run(workload: NoReuse, setup: PacedSetup) -> None:
    longest = workload.prompt_tokens + workload.answer_len + 16
    with Comparison("no-reuse", workload, setup) as session:
        engines = paced_engines(setup, session.scratch, longest, longest)
        peers = list(HICACHE_MODES) if setup.engine is EngineName.SGLANG else []
        session.run(["no-cache", "kvtier", *peers], engines, partial(_measure, workload))


def run_own(workload: NoReuse, setup: PacedSetup, command: Command) -> None:
    with OwnComparison("no-reuse", workload, setup, command) as session:
        session.compare(sizing.no_reuse, _measure)


async def _measure(workload: NoReuse, system: System, client: Client) -> AsyncIterator[Run]:
    slots = asyncio.Semaphore(workload.concurrency)

    async def tokens_served(prompt: str) -> int:
        async with slots:
            request, _ = await client.ask(prompt, workload.answer_len)
        return 0 if request.error else request.prompt_tokens + request.output_tokens

    speeds, before = [], system.counters()
    client.begin("no reuse")
    for _ in range(workload.repeats):
        prompts = [fresh_text(workload.prompt_tokens) for _ in range(workload.prompts)]
        start = client.now()
        tokens = await asyncio.gather(*map(tokens_served, prompts))
        speeds.append(sum(tokens) / (client.now() - start))
    figures = summarise("median throughput", speeds, unit="tokens/s", better="higher")
    alone = []  # a queue would hide what a lookup adds
    for _ in range(workload.prompts // 2):
        await asyncio.sleep(_QUIET_SECONDS)
        request, _ = await client.ask(fresh_text(workload.prompt_tokens))
        alone.append(request)
    figures += summarise("median time to first token, alone", first_token_times(alone))
    yield finish(system, client, figures, system.counters() - before)
