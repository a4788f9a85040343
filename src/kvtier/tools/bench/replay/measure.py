"""Sends a plan's turns to one system, and makes figures of what came back."""

import asyncio
from collections.abc import AsyncIterator
from statistics import fmean, quantiles, stdev

from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import finish
from kvtier.tools.bench.conversation import reuse
from kvtier.tools.bench.replay.plan import Plan
from kvtier.tools.bench.replay.prompts import Prompts
from kvtier.tools.bench.replay.turns import Turn
from kvtier.tools.bench.results import Figure, Request, Run, first_token_times, summarise
from kvtier.tools.bench.systems import System


async def measure(plan: Plan, system: System, client: Client) -> AsyncIterator[Run]:
    if not system.engines and (most := await client.longest_request()):
        plan.check_fits(most, "raise the server's --max-model-len")
    prompts = Prompts(plan.workload.length_scale)
    client.begin("replay")
    for turn in plan.earlier:
        await client.ask(prompts.of(turn.request), measured=False)
    await asyncio.to_thread(system.settle)
    before, start = system.counters(), client.now()
    tasks: dict[Turn, asyncio.Task[Request]] = {}

    async def send(turn: Turn) -> Request:
        await asyncio.sleep(start + plan.due(turn) - client.now())
        if turn.parent in tasks:
            await tasks[turn.parent]
        request, _ = await client.ask(prompts.of(turn.request), plan.output_tokens(turn))
        request.user, request.turn = turn.session, turn.number
        request.reusable_tokens = plan.reusable_tokens(turn)
        return request

    tasks |= {turn: asyncio.create_task(send(turn)) for turn in plan.turns}
    sent = dict(zip(tasks, await asyncio.gather(*tasks.values()), strict=True))
    seconds = client.now() - start
    figures = _figures(plan, sent, start)
    yield finish(system, client, figures, system.counters() - before, seconds)


def _figures(plan: Plan, sent: dict[Turn, Request], start: float) -> list[Figure]:
    times = first_token_times(sent.values())
    if not times:
        return []
    figures = summarise("mean time to first token", times, fmean)
    if len(times) > 1:
        cuts, noise = quantiles(times, n=100, method="inclusive"), stdev(times)
        for rank in (50, 90, 99):
            figures.append(
                Figure(f"{rank}th percentile", cuts[rank - 1], "s", "lower", noise=noise)
            )
    # A slow system holds back its own load, which its time to first token does not show.
    delays = [max(0, request.sent - start - plan.due(turn)) for turn, request in sent.items()]
    figures.append(Figure("mean delay in sending", fmean(delays), "s", "lower", delays, noise=0.05))
    if short := sum(0 < r.output_tokens < plan.output_tokens(turn) for turn, r in sent.items()):
        figures.append(Figure("answers that ended early", short, "", "lower"))
    return figures + reuse(sent.values())
