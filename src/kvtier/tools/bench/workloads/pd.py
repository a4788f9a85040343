"""Prefill and decode on separate engines: the hand-off's cost, then that of later turns."""

from collections.abc import AsyncIterator
from statistics import fmean, median

from kvtier.errors import UserError
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.conversation import QUESTION_TOKENS, Conversation
from kvtier.tools.bench.options import Pd, PdSetup
from kvtier.tools.bench.results import Run, first_token_times, summarise
from kvtier.tools.bench.session import Session, finish
from kvtier.tools.bench.systems import System, paced_engines
from kvtier.tools.bench.text import fresh_text


def run(workload: Pd, setup: PdSetup) -> None:
    if workload.num_users * workload.prompt_tokens * setup.bytes_per_token <= setup.device:
        raise UserError("the conversations fit the device: raise --num-users or lower --device")
    history = max(0, workload.prompt_tokens - QUESTION_TOKENS)
    without_hand_off: list[float] = []

    async def measure(system: System, client: Client) -> AsyncIterator[Run]:
        users = [Conversation(user, fresh_text(history)) for user in range(workload.num_users)]

        async def take_turns(case: str, rounds: int) -> list[float]:
            client.begin(case)
            for user in users * rounds:
                await user.speak(client, workload.answer_len, measured=True)
            return first_token_times(client.requests)

        before = system.counters()
        times = await take_turns("first turn", 1)
        figures = summarise("median time to first token", times)
        if system.name == "floor":
            without_hand_off.extend(times)
        elif without_hand_off:
            added = [time - median(without_hand_off) for time in times]
            figures = summarise("time added by the hand-off", added) + figures
        between = system.counters()
        yield finish(system, client, figures, between - before)

        times = await take_turns("later turns", workload.num_rounds - 1)
        figures = summarise("mean time to first token", times, fmean)
        yield finish(system, client, figures, system.counters() - between)

    longest = history + workload.num_rounds * (QUESTION_TOKENS + workload.answer_len) + 1
    with Session("pd", workload, setup) as session:
        engines = paced_engines(setup, session.scratch, longest, longest * workload.num_users)
        session.run(["floor", "nixl", "kvtier"], engines, measure, disaggregated=True)
