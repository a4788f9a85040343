"""Prints the figures of docs/eviction.md: python -m tests.core.figures [TRACE ...]"""

import heapq
import random
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

from msgspec.structs import replace

from kvtier.core.eviction import Lru, Reuse
from kvtier.core.eviction.base import Ranked, Visit
from kvtier.core.stats.sizing import Sizing
from kvtier.tools.simulate.replay import Replay, replay
from kvtier.tools.simulate.trace import Request, read_trace
from tests.core import traffic


class NeverPromotes(Reuse):
    def expected(self, now):
        return iter(())


class EndsLate(Replay):
    """A server with no write-back: it stores at once, and a turn ends after its output."""

    TOKENS_PER_SECOND = 50

    def __init__(self, policy, ram_tokens):
        super().__init__(policy, ram_tokens)
        self.writes_back = False
        self._running = []

    def rate(self, requests):
        for request in requests:
            while self._running and self._running[0][0] <= request.time:
                now, _, ended, visit = heapq.heappop(self._running)
                super()._end(ended, visit, now)
            self.serve(request)
        return self.hits.rate

    def _end(self, request, visit, now):
        end = now + request.output_tokens / self.TOKENS_PER_SECOND
        heapq.heappush(self._running, (end, now, request, visit))


class Sizer(Sizing):
    """With a policy of its own, which it tells of each request as the server would."""

    def __init__(self, policy, ram_bytes, disk_bytes):
        self.policy = policy()
        super().__init__(self.policy, ram_bytes, disk_bytes)

    def observe(self, keys, chunk_bytes, chunk_tokens, prompt_tokens, now):
        visit = self.policy.visit(keys, chunk_bytes, now)
        super().observe(keys, chunk_bytes, chunk_tokens, prompt_tokens, visit)
        return visit


def generated() -> None:
    for generate in (traffic.zipf, traffic.scan, traffic.shifting):
        requests = generate(3600)
        for size in (100, 400, 1500):
            gain = replay(requests, Reuse(), size).rate / replay(requests, Lru(), size).rate
            print(f"{generate.__name__}, {size} chunks: {gain:.2f}x LRU")
    for policy in (Lru, Reuse):
        print(f"loop, {policy.__name__}: {replay(traffic.loop(40, 1), policy(), 400).rate:.1%}")


def promotion(name: str, requests: list[Request], ram: int) -> None:
    for policy in (Lru, NeverPromotes, Reuse):
        hits = replay(requests, policy(), ram, 10 * ram)
        read = (hits.disk + hits.promoted) / hits.prompt
        print(f"{name}, {policy.__name__}: {hits.ram_rate:.1%} in RAM, {read:.1%} read from disk")


def sizing(name: str, requests: list[Request], ram: int) -> None:
    estimator = Sizer(Reuse, ram, 8 * ram)
    for request in requests:
        size = request.block_tokens
        visit = estimator.observe(request.keys, size, size, request.prompt_tokens, request.time)
        estimator.policy.end(visit, request.output_tokens, request.stop, request.time)
    error = max(
        abs(rate - replay(requests, Reuse(), int(size * float(factor[:-1]))).rate)
        for size, rates in zip((ram, 8 * ram), estimator.estimates().values(), strict=True)
        for factor, rate in rates.items()
    )
    print(f"{name}: sizing is off by at most {100 * error:.1f} points")


def endings(name: str, requests: list[Request], ram: int) -> None:
    late = EndsLate(Reuse(), ram).rate(requests)
    no_stop = replay([replace(request, stop="") for request in requests], Reuse(), ram).rate
    print(f"{name}, {ram:,} tokens: {late:.1%} with late ends, {no_stop:.1%} without stop")


def microseconds(call) -> str:
    spans = []
    for step in range(1000):
        start = time.thread_time()
        call(step)
        spans.append(time.thread_time() - start)
    return f"{1e6 * statistics.median(spans):.0f} us"


def costs(ram: int, disk: int) -> None:
    rng, policy = random.Random(0), Reuse()
    estimator = Sizing(policy, ram, disk)
    ranking, _ = policy.ranking(ram), policy.ranking(disk)
    chains = [traffic.chain(rng.randrange(500), 500) for _ in range(1000)]
    for _ in range(ram):
        ranking.add(Ranked(rng.randbytes(16), Visit(1000 * rng.random())))

    def learn(now):
        policy.end(policy.visit(chains[now], 1, now), rng.randrange(2000), "end_turn", now)

    def size(now):
        estimator.observe(chains[now], 1, 1, 500, Visit(now))

    print(
        f"{ram:,} + {disk:,} chunks:",
        f"learning {microseconds(learn)},",
        f"sizing {microseconds(size)},",
        f"victim {microseconds(lambda now: ranking.discard(ranking.worst(1000 + now, bool)))}",
    )


def memory(ram: int, disk: int) -> None:
    tracemalloc.start()
    rng, policy = random.Random(0), Reuse()
    estimator = Sizing(policy, ram, disk)
    policy.ranking(ram), policy.ranking(disk)
    for now in range(22_000):  # enough to fill the history
        keys = [rng.randbytes(24) for _ in range(16)]
        visit = policy.visit(keys, 1, now / 3)
        estimator.observe(keys, 1, 1, 16, visit)
        policy.end(visit, rng.randrange(2000), "end_turn", now / 3)
    print(f"{ram:,} + {disk:,} chunks: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")


if __name__ == "__main__":
    generated()
    promotion("cycling", traffic.cycling(300), 16 * 85)
    for path in map(Path, sys.argv[1:]):
        trace = read_trace(path)
        promotion(path.stem, trace, 1_024_000)
        sizing(path.stem, trace, 1_024_000)
        if any(request.stop for request in trace):
            endings(path.stem, trace, 1_024_000)
            endings(path.stem, trace, 2_048_000)
    costs(1_300, 13_000)
    costs(100_000, 1_000_000)
    memory(100_000, 1_000_000)
