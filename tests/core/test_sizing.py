import random
import tracemalloc

import pytest

from kvtier.core.eviction import POLICIES
from kvtier.tools.simulate.replay import replay
from tests.core import traffic
from tests.core.figures import Sizer


@pytest.mark.parametrize("policy", POLICIES.values())
@pytest.mark.parametrize("requests", [traffic.scan(1200), traffic.cycling(150)])
def test_estimates_are_near_a_full_simulation(policy, requests):
    sizes = {"ram": 700, "disk": 3000}
    sizing = Sizer(policy, sizes["ram"] * 4096, sizes["disk"] * 4096)
    for request in requests:
        sizing.observe(request.keys, 4096, 256, 256 * len(request.keys), request.time)
    for tier, name, factor in [("ram", "0.5x", 0.5), ("ram", "2x", 2), ("disk", "4x", 4)]:
        simulated = replay(requests, policy(), int(sizes[tier] * factor)).rate
        assert sizing.estimates()[tier][name] == pytest.approx(simulated, abs=0.03)


def test_rates_count_every_prompt_token_and_each_shard_once():
    sizing = Sizer(POLICIES["reuse"], 100, 0)
    assert sizing.estimates() == {}
    for now in (0, 1):
        sizing.observe(traffic.chain("two shards", 4), 1, 128, 600, now)
    sizing.observe([], 1, 128, 80, 2)
    assert sizing.estimates() == {"ram": dict.fromkeys(["0.5x", "1x", "2x", "4x"], 512 / 1280)}


def test_a_tier_of_no_size_has_no_hits():
    sizing = Sizer(POLICIES["reuse"], 0, 10)
    for now in (0, 1):
        sizing.observe(traffic.chain("a", 4), 1, 1, 4, now)
    assert (sizing.estimates()["ram"]["4x"], sizing.estimates()["disk"]["1x"]) == (0, 0.5)


def test_memory_does_not_grow_with_the_tiers():
    rng = random.Random(0)
    tracemalloc.start()
    sizing = Sizer(POLICIES["lru"], 20_000, 10**6)
    for now in range(200):
        sizing.observe([rng.randbytes(24) for _ in range(500)], 1, 1, 500, now)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 2_000_000
