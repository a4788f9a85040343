"""Many users in long conversations, on the schedule of LMBenchmark's multi-round-qa.py."""

import asyncio
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, quantiles, stdev

from kvtier.errors import UserError
from kvtier.tools.bench.client import Client
from kvtier.tools.bench.comparison import ALL_SYSTEMS, Comparison, finish
from kvtier.tools.bench.conversation import QUESTION_TOKENS, Conversation, reuse
from kvtier.tools.bench.options import MultiRound, PacedSetup, Target, positive_numbers
from kvtier.tools.bench.own import sizing
from kvtier.tools.bench.own.command import Command
from kvtier.tools.bench.own.comparison import OwnComparison
from kvtier.tools.bench.results import Figure, Request, Run, first_token_times, summarise
from kvtier.tools.bench.systems import System, paced_engines
from kvtier.tools.bench.text import fresh_text

_RECOVERED = 1.5  # times the mean before the surge


@dataclass
class Schedule:
    """When users speak. Its own clock runs `surge` times as fast as the wall's during the surge."""

    workload: MultiRound
    users: int
    qps: float

    def __post_init__(self) -> None:
        time, warmup = self.workload.time, self.workload.warmup
        self.warmup = time / 2 if warmup is None else warmup
        if not self.warmup < time:
            raise UserError("nothing would be measured: make --warmup shorter than --time")
        self.gap = self.users / self.qps
        self.quarter = (time - self.warmup) / 4
        self.surge_start = self.warmup + self.quarter

    def from_wall(self, wall: float) -> float:
        surged = min(max(wall - self.surge_start, 0), self.quarter)
        return wall + surged * (self.workload.surge - 1)

    def to_wall(self, own: float) -> float:
        surged = min(max(own - self.surge_start, 0) / self.workload.surge, self.quarter)
        return own - surged * (self.workload.surge - 1)

    def arrivals(self) -> list[tuple[float, int]]:
        """Each user's first request and number of turns.

        Users join as often as they leave. Those present at the start joined on the same beat
        before it, so they are part of the way through their turns, though none is cached yet.
        """
        rounds = self.workload.num_rounds
        beat = (rounds - 1) / self.qps
        arrivals = []
        for user in range(-self.users, math.ceil(self.from_wall(self.workload.time) / beat)):
            joined = user * beat
            past = math.floor(-joined / self.gap + 1e-9) + 1 if user < 0 else 0
            if past < rounds:
                arrivals.append((joined + past * self.gap, rounds - past))
        return arrivals


def schedules(workload: MultiRound) -> list[Schedule]:
    users = positive_numbers(workload.num_users, "--num-users")
    rates = positive_numbers(workload.qps, "--qps")
    if not all(count.is_integer() for count in users):
        raise UserError("--num-users takes whole numbers, like 30 or 15,30,45")
    if len(rates) not in (1, len(users)):
        raise UserError("give one --qps value, or one for each value of --num-users")
    cases = dict.fromkeys(zip(users, rates * len(users), strict=False))
    return [Schedule(workload, int(count), qps) for count, qps in cases]


def tokens_needed(workload: MultiRound) -> tuple[int, int]:
    """Those of the longest request, and of all conversations."""
    cases = schedules(workload)
    longest = workload.shared_system_prompt + workload.user_history_prompt
    longest += workload.num_rounds * (QUESTION_TOKENS + workload.answer_len) + 1
    return longest, longest * max(len(case.arrivals()) for case in cases)


def run(workload: MultiRound, setup: PacedSetup, target: Target) -> None:
    longest, total = tokens_needed(workload)
    with Comparison("multi-round", workload, setup, target) as session:
        engines = paced_engines(setup, session.scratch, longest, total)
        session.run(ALL_SYSTEMS, engines, partial(measure_cases, workload))


def run_own(workload: MultiRound, setup: PacedSetup, command: Command) -> None:
    # Mistakes show before an engine has taken its minutes to start.
    schedules(workload if "time" in command.given else replace(workload, warmup=0))
    with OwnComparison("multi-round", workload, setup, command) as session:
        session.compare(sizing.multi_round, measure_cases)


async def measure_cases(workload: MultiRound, system: System, client: Client) -> AsyncIterator[Run]:
    for case in schedules(workload):
        system.forget()
        yield await _measure(case, system, client)


async def _measure(schedule: Schedule, system: System, client: Client) -> Run:
    workload = schedule.workload
    shared = fresh_text(workload.shared_system_prompt)

    async def converse(user: int, due: float, turns: int) -> None:
        conversation = None
        for turn in range(turns):
            if max(schedule.to_wall(due), client.now()) >= workload.time:
                return
            await asyncio.sleep(schedule.to_wall(due) - client.now())
            conversation = conversation or Conversation(
                user, shared + fresh_text(workload.user_history_prompt)
            )
            measured = turn > 0 and client.now() >= schedule.warmup
            request = await conversation.speak(client, workload.answer_len, measured=measured)
            due = schedule.from_wall(request.sent) + schedule.gap

    client.begin(f"{schedule.users} users at {schedule.qps:g} requests/s")
    users = asyncio.gather(*(converse(n, *due) for n, due in enumerate(schedule.arrivals())))
    # An error that ends the run does not wait for the warm-up.
    await asyncio.wait([users], timeout=schedule.warmup)
    if users.done():
        users.result()
    before = await asyncio.to_thread(system.counters)
    await users
    seconds = max(client.now(), workload.time) - schedule.warmup
    figures = _figures(schedule, client.requests)
    return finish(system, client, figures, system.counters() - before, seconds)


def _figures(schedule: Schedule, requests: list[Request]) -> list[Figure]:
    times = first_token_times(requests)
    if not times:
        return []
    figures = summarise("mean time to first token", times, fmean)
    if len(times) > 1:
        tail = quantiles(times, n=10, method="inclusive")[-1]
        figures.append(Figure("90th percentile", tail, "s", "lower", noise=stdev(times)))
    # Users wait for their answers, so a slow system is also sent less.
    answered = sum(not r.error and r.sent >= schedule.warmup for r in requests)
    figures.append(Figure("answered", answered / (4 * schedule.quarter), "requests/s", "higher"))
    if schedule.workload.surge > 1:
        figures += surge_figures(schedule, requests)
    return figures + reuse(requests)


def surge_figures(schedule: Schedule, requests: list[Request]) -> list[Figure]:
    def between(start: float, seconds: float) -> list[float]:
        return first_token_times(r for r in requests if start <= r.sent < start + seconds)

    quarter, end = schedule.quarter, schedule.surge_start + schedule.quarter
    before = between(schedule.warmup, quarter)
    figures = summarise("mean before the surge", before, fmean)
    figures += summarise("mean during the surge", between(schedule.surge_start, quarter), fmean)
    figures += summarise("mean in the last quarter", between(end + quarter, quarter), fmean)
    # Recovered once a whole round of users is served nearly as fast as before; else no figure.
    for second in range(math.ceil(2 * quarter)):
        times = between(end + second, schedule.gap)
        if before and times and fmean(times) <= _RECOVERED * fmean(before):
            return [*figures, Figure("recovered after", second, "s", "lower", noise=schedule.gap)]
    return figures
