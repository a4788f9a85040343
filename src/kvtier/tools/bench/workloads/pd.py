"""Prefill and decode on separate engines: the hand-off's cost, then that of later turns."""

from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Any

from kvtier.errors import UserError
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import Comparison, finish
from kvtier.tools.bench.conversation import QUESTION_TOKENS, Conversation
from kvtier.tools.bench.options import Pd, PdSetup
from kvtier.tools.bench.results import Run, first_token_times, summarise
from kvtier.tools.bench.systems import (
    EngineFactory,
    KVTier,
    System,
    nixl,
    paced_engines,
    server_flags,
)
from kvtier.tools.bench.text import fresh_text
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.vllm import BaseEngine, Router


class _Disaggregated(System):
    """A prefiller and a decoder behind vllm-router."""

    def __init__(self, name: str, prefiller: BaseEngine, decoder: BaseEngine, log: Path) -> None:
        router = Router([prefiller.url], [decoder.url], log)
        super().__init__(name, router.url, decoder.model)
        self.engines, self.processes = [prefiller, decoder], [prefiller, decoder, router]


class _PdComparison(Comparison):
    def _assemble(self, name: str, make_engine: EngineFactory, disk: Path) -> System:
        def pair(wiring: Callable[[str], tuple[Mapping[str, Any], Mapping[str, str]]]) -> System:
            prefiller, decoder = (
                make_engine(name, self.logs / f"{name}-{role}.log", *wiring(role))
                for role in ("kv_producer", "kv_consumer")
            )
            return _Disaggregated(name, prefiller, decoder, self.logs / f"{name}-router.log")

        if name == "nixl":
            return pair(nixl)
        if name == "kvtier":
            flags, log = server_flags(self.setup, disk), self.logs / f"{name}-server.log"
            server = CacheServer(*flags, socket=self.socket, log=log)
            return KVTier(pair(lambda role: (server.connector(role), {})), server)
        return super()._assemble(name, make_engine, disk)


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
    with _PdComparison("pd", workload, setup) as session:
        engines = paced_engines(setup, session.scratch, longest, longest * workload.num_users)
        session.run(["floor", "nixl", "kvtier"], engines, measure)
