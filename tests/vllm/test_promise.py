"""The promise: on vLLM's real scheduler, kvtier computes no more tokens than no connector does.

Each seed makes an engine, a cache and some traffic, and plays that traffic with and without kvtier.
"""

import contextlib
import random
from dataclasses import dataclass

import pytest

from tests.vllm.conftest import started_server
from tests.vllm.fake_model import VOCABULARY
from tests.vllm.rig import running
from tests.vllm.test_faults import flip_a_byte

QUICK_SEEDS = 24
CHUNK = 256
LONGEST = 2400
SERVERS = {
    "roomy": (),
    "slow disk": ("--disk-bandwidth", "1MB"),
    "small pool": ("--ram", "400kB"),
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("mix", range(metafunc.config.getoption("--seeds") or QUICK_SEEDS))


@dataclass
class Planned:
    tokens: list
    max_tokens: int
    priority: int
    abort: str | None  # by its own progress: a faster engine is further on at any given step


def text(rng, least, most):
    return rng.choices(range(VOCABULARY), k=rng.randint(least, most))


def make_engine(rng):
    kind = rng.choice(
        ["full", "full", "full", "hybrid", "hybrid", "recurrent", "recurrent", "chunked"]
    )
    block = 256 if kind == "recurrent" else rng.choice([16, 64, 128])
    groups = 1 if kind == "full" else 2
    return {
        "disable_hybrid_kv_cache_manager": False,
        "prefix_match_unit": rng.choice([None, 32]) if kind == "recurrent" else None,
        "kind": kind,
        "block_size": block,
        "blocks": int(groups * LONGEST / block * rng.choice([1, 1.2, 2, 4, 10])) + 8,
        "max_model_len": LONGEST,
        "max_num_batched_tokens": rng.choice([512, 2048]),
        "max_num_seqs": rng.choice([4, 32]),
        "async_scheduling": rng.random() < 0.5,
        "scheduling_policy": rng.choice(["fcfs", "fcfs", "priority"]),
    }


def make_traffic(rng):
    """A tree of prompts, and waves of requests for it. A prompt that repeats stands for samples."""
    tree = [text(rng, 200, 1500) for _ in range(rng.randint(1, 3))]
    for _ in range(rng.randint(0, 6)):
        parent = rng.choice(tree)
        kept = rng.choice([len(parent), rng.randint(1, len(parent))])
        tree.append((parent[:kept] + text(rng, 1, 700))[: LONGEST - 500])
    waves = []
    for _ in range(rng.randint(1, 3)):
        wave = []
        for _ in range(rng.randint(1, 4)):
            trunk, own = rng.choice(tree), rng.choice([0, 0, 40, 300])
            for _ in range(rng.choice([1, 2, 4, 8])):
                abort = rng.choice([None] * 9 + ["waiting", "admitted", "decoding"])
                tokens = trunk + text(rng, own // 2, own)
                wave.append(Planned(tokens, rng.choice([1, 4, 70, 150]), rng.randrange(3), abort))
        if rng.random() < 0.5:
            rng.shuffle(wave)
        waves.append(wave)
    return tree, waves


def fill_cache(rng, rig, server, tree):
    """Parts of the tree go to disk, some of those files are damaged, and other parts go to RAM."""
    for tier in ("disk", "ram"):
        for tokens in tree:
            if rng.random() < 0.5:
                rig.ask(tokens[: rng.choice([len(tokens), rng.randint(1, len(tokens))])])
        if tier == "disk":
            files = server.files()
            server.clear("ram")
            if files and rng.random() < 0.3:
                flip_a_byte(rng.choice(files))
    assert rig.core.reset_prefix_cache()


def play(rig, waves):
    """Each wave comes once the one before has a first token each. Gives the tokens computed."""
    rig.computed, live, requests = 0, [], []

    def abort_those_due():
        for planned, answer in live:
            request = rig.scheduler.requests.get(answer.id)
            if request is None or request.is_finished():
                continue
            admitted = request.status.name != "WAITING"
            due = {"waiting": True, "admitted": admitted, "decoding": len(answer.tokens) >= 2}
            if due.get(planned.abort):
                rig.abort(answer)

    def has_begun():
        abort_those_due()
        return all(request.num_output_tokens or request.is_finished() for request in requests)

    for wave in waves:
        for planned in wave:
            answer = rig.add(planned.tokens, planned.max_tokens, priority=planned.priority)
            live.append((planned, answer))
            requests.append(rig.scheduler.requests[answer.id])
        rig.run_until(has_begun)
    rig.run_until(lambda: has_begun() and all(request.is_finished() for request in requests))
    rig.drain()
    assert all(len(a.tokens) == planned.max_tokens for planned, a in live if not planned.abort)
    return rig.computed, sum(request.num_preemptions for request in requests)


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(started_server(*flags)) for name, flags in SERVERS.items()}


def test_kvtier_computes_no_more_than_no_connector(servers, model, mix):
    rng = random.Random(mix)
    engine, (tree, waves) = make_engine(rng), make_traffic(rng)
    name = rng.choice(list(servers))
    server, speed = servers[name], rng.choice([100, 20_000, 1_000_000, None])
    server.clear()
    with running(model, None, **engine) as rig:
        without, _ = play(rig, waves)
    with running(model, server.connector(), speed=speed, **engine) as rig:
        fill_cache(rng, rig, server, tree)
        computed, preemptions = play(rig, waves)
        assert not (rig.tracker.loads.leaders._by_request or rig.tracker.requests)
    server.wait_until_idle()
    assert computed <= without + CHUNK * preemptions  # see docs/hits.md for the margin
