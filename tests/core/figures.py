"""Prints the figures of docs/eviction.md: python -m tests.core.figures [TRACE ...]"""

import random
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

from kvtier.core.eviction import Lru, Reuse
from kvtier.core.eviction.base import Ranked, Visit
from kvtier.core.stats.sizing import Sizing
from kvtier.tools.simulate.replay import replay
from kvtier.tools.simulate.trace import Request, read_trace
from tests.core import traffic


class NeverPromotes(Reuse):
    def expected(self, now):
        return iter(())


class Sizer(Sizing):
    """With a policy of its own, which it tells of each request as the server would."""

    def __init__(self, policy, ram_bytes, disk_bytes):
        self.policy = policy()
        super().__init__(self.policy, ram_bytes, disk_bytes)

    def observe(self, keys, chunk_bytes, chunk_tokens, prompt_tokens, now):
        visit = self.policy.visit(keys, chunk_bytes, now)
        super().observe(keys, chunk_bytes, chunk_tokens, prompt_tokens, visit)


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
        estimator.observe(request.keys, size, size, request.prompt_tokens, request.time)
    error = max(
        abs(rate - replay(requests, Reuse(), int(size * float(factor[:-1]))).rate)
        for size, rates in zip((ram, 8 * ram), estimator.estimates().values(), strict=True)
        for factor, rate in rates.items()
    )
    print(f"{name}: sizing is off by at most {100 * error:.1f} points")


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

    def size(now):
        estimator.observe(chains[now], 1, 1, 500, Visit(now))

    print(
        f"{ram:,} + {disk:,} chunks:",
        f"visit {microseconds(lambda now: policy.visit(chains[now], 1, now))},",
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
        estimator.observe(keys, 1, 1, 16, policy.visit(keys, 1, now / 3))
    print(f"{ram:,} + {disk:,} chunks: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")


if __name__ == "__main__":
    generated()
    promotion("cycling", traffic.cycling(300), 16 * 85)
    for path in map(Path, sys.argv[1:]):
        trace = read_trace(path)
        promotion(path.stem, trace, 1_024_000)
        sizing(path.stem, trace, 1_024_000)
    costs(1_300, 13_000)
    costs(100_000, 1_000_000)
    memory(100_000, 1_000_000)
