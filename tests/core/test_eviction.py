import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvtier.core.eviction import POLICIES, traits
from kvtier.core.eviction.base import Ranked, Visit
from kvtier.core.eviction.curve import STAGE_ENDS, Curve, stage_of
from kvtier.core.eviction.history import History
from kvtier.core.eviction.lru import Lru
from kvtier.core.eviction.model import Model
from kvtier.core.eviction.outlook import Outlook
from kvtier.core.eviction.reuse import Reuse
from kvtier.tools.simulate.replay import Hits, Replay, replay
from tests.core import traffic
from tests.core.figures import EndsLate, NeverPromotes

HALF_OF_CYCLE = 1200  # chunks


def tails(count: int) -> list[Ranked]:
    rng = random.Random(0)
    return [Ranked(rng.randbytes(24), Visit(float(-number))) for number in range(count)]


class LearnsBackwards(Reuse):
    def _density(self, visit, now):
        return -super()._density(visit, now)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    policy=st.sampled_from(sorted(POLICIES)),
    steps=st.lists(st.tuples(st.booleans(), st.integers(0, 299), st.integers(1, 300)), max_size=12),
    stride=st.integers(1, 300),
)
def test_a_ranking_offers_an_evictable_tail_whenever_it_has_one(policy, steps, stride):
    ranking, chunks, ranked = POLICIES[policy]().ranking(1000), tails(300), set()
    evictable = set(chunks[::stride])
    for adding, start, count in steps:
        for chunk in chunks[start : start + count]:
            if not adding:
                ranking.discard(chunk)
                ranked.discard(chunk)
            elif chunk not in ranked:
                ranking.add(chunk)
                ranked.add(chunk)
        assert ranking.worst(0, evictable.__contains__) in (ranked & evictable or {None})
        assert sorted(map(id, ranking)) == sorted(map(id, ranked))


@pytest.mark.parametrize("policy", POLICIES)
def test_a_cold_policy_evicts_the_oldest_and_notices_a_use(policy):
    ranking, chunks = POLICIES[policy]().ranking(1000), tails(10)
    for chunk in chunks:
        ranking.add(chunk)
    assert ranking.worst(0, lambda chunk: True) is chunks[-1]
    chunks[-1].visit = Visit(0.0)
    assert ranking.worst(0, lambda chunk: True) is chunks[-2]


def test_a_search_looks_at_few_tails_when_most_are_busy():
    ranking, asked = Reuse().ranking(10**6), []
    for chunk in tails(20_000):
        ranking.add(chunk)
    assert ranking.worst(0, lambda chunk: asked.append(chunk) or chunk.visit.time % 50 == 0)
    assert len(asked) < 500


@pytest.mark.parametrize("generate", [traffic.zipf, traffic.scan, traffic.shifting])
@pytest.mark.parametrize(("capacity", "least_gain"), [(100, 1.2), (400, 0.98), (1500, 0.98)])
def test_reuse_keeps_up_with_lru_and_beats_it_in_a_small_cache(generate, capacity, least_gain):
    requests = generate(1800)
    lru_rate = replay(requests, Lru(), capacity).rate
    assert replay(requests, Reuse(), capacity).rate >= least_gain * lru_rate > 0


def test_conversations_that_cycle_through_twice_the_capacity_still_hit():
    requests = traffic.cycling(200)
    assert replay(requests, Lru(), HALF_OF_CYCLE).rate < 0.05  # the system prompt
    assert replay(requests, Reuse(), HALF_OF_CYCLE).rate > 0.4


@pytest.mark.parametrize("gap", [0, 0.001, 1, 600])
def test_a_loop_is_learned_at_any_pace(gap):
    requests = traffic.loop(40, gap)
    assert replay(requests, Lru(), 400).rate == 0
    assert replay(requests, Reuse(), 400).rate > 0.4


def test_reuse_follows_a_change_of_traffic():
    cache, before = Replay(Reuse(), HALF_OF_CYCLE), traffic.zipf(2000)
    for request in before:
        cache.serve(request)
    for request in traffic.cycling(300):
        if request.time == 100:
            cache.hits = Hits()
        cache.serve(traffic.request(before[-1].time + request.time, request.keys))
    assert cache.hits.rate > 0.4


@pytest.mark.parametrize("fact", ["stop", "output", "gaps"])
@pytest.mark.parametrize("late", [False, True], ids=["ends at once", "ends late"])
def test_each_fact_of_an_agents_turn_is_learned_from(fact, late, monkeypatch):
    def rate(requests):
        return (
            EndsLate(Reuse(), 300).rate(requests) if late else replay(requests, Reuse(), 300).rate
        )

    requests = traffic.agents(2000, fact)
    knowing = rate(requests)
    if fact == "gaps":
        monkeypatch.setattr(traits, "of_gaps", lambda past: [])
    hidden = {"stop": {"stop": ""}, "output": {"output_tokens": 0}, "gaps": {}}[fact]
    blind = rate([replace(request, **hidden) for request in requests])
    assert knowing > 1.1 * blind


def after_brief_turns(ends):
    """A policy whose prompts all return within 10 s, or never. Gives one that is 100 s old."""
    policy = Reuse()
    for now in range(1000):
        visit = policy.visit(traffic.chain((now % 5, now // 50), 8), 1, now)
        if ends(now):
            policy.end(visit, 10, "tool_use", now + 0.5)
        if now == 900:
            old = policy.visit(traffic.chain("old", 8), 1, now)
    return policy, old


def test_a_request_that_runs_for_long_is_kept_until_it_ends():
    policy, running = after_brief_turns(ends=lambda now: True)
    ranking, chunk = policy.ranking(1000), Ranked(b"running", running)
    idle = Ranked(b"idle", Visit(970))
    ranking.add(chunk), ranking.add(idle)
    assert ranking.worst(1000) is idle
    assert policy.worth(running, 1000) > 0.8
    policy.end(running, 5000, "end_turn", 1000)
    assert policy.worth(running, 1000) < 0.5


@pytest.mark.parametrize("ends", [lambda now: False, lambda now: now % 2], ids=["all", "half"])
def test_requests_whose_ends_are_lost_do_not_run_for_ever(ends):
    policy, old = after_brief_turns(ends)
    assert policy.worth(old, 1000) < 0.5


def test_an_end_may_come_twice_or_late_or_for_any_visit():
    policy = Reuse()
    first = policy.visit(traffic.chain("a", 4), 1, 0)
    policy.visit(traffic.chain("a", 5), 1, 1)
    policy.visit(traffic.chain("b", 5), 1, 1e6)
    for visit in (first, first, Visit(0), policy.visit([], 1, 1e6)):
        policy.end(visit, 2**48, "abort", 1e6)
        assert 0 <= policy.worth(visit, 1e6) <= 1


def test_visits_that_are_forgotten_share_a_few_outlooks():
    model, visits = Model(), []
    history = History(model)
    for request in traffic.agents(1000, "output"):
        visits.append(history.visit(request.keys, request.time, limit=100))
        model.end(visits[-1], request.output_tokens, request.stop, request.time)
    assert len({visit.outlook for visit in visits[:500]}) < 30


def test_a_policy_that_learns_wrongly_falls_back_to_lru():
    requests = traffic.zipf(2000)
    lru_rate = replay(requests, Lru(), 600).rate
    assert replay(requests, LearnsBackwards(), 600).rate > 0.95 * lru_rate


def test_prompts_that_are_still_to_return_do_not_make_the_oldest_age_look_certain():
    model = Model()
    history, stage = History(model), stage_of(100)
    start, end = STAGE_ENDS[stage - 1 : stage + 1]
    for now in range(int(end) - 1):  # nobody has lived through the stage yet
        history.visit(traffic.chain(now, 4), now, 1000)
        if now > start + 1 and now % 10 == 0:
            history.visit(traffic.chain(now - int(start) - 1, 4), now, 1000)
    model.pooled.refit()
    assert 0.05 < model.pooled.hazard[stage] < 0.3


def test_promotion_turns_disk_hits_into_ram_hits():
    requests = traffic.cycling(200)
    without = replay(requests, NeverPromotes(), HALF_OF_CYCLE, 6000)
    promoting = replay(requests, Reuse(), HALF_OF_CYCLE, 6000)
    assert promoting.rate == without.rate
    assert promoting.ram > 1.5 * without.ram
    assert promoting.promoted + promoting.disk < replay(requests, Lru(), HALF_OF_CYCLE, 6000).disk


def test_nothing_is_expected_when_return_times_are_diffuse():
    policy, rng, now = Reuse(), random.Random(0), 0.0
    policy.ranking(100)
    for _ in range(2000):
        now += rng.expovariate(2)
        assert not list(policy.expected(now))
        policy.visit(traffic.chain(rng.randrange(30), 8), 1, now)


def test_a_chain_is_expected_once_and_shortly_before_it_returns():
    policy, named = Reuse(), []
    policy.ranking(10**6)
    for tick in range(3000):
        named += [tick % 300 / 10 for key in policy.expected(tick / 10) if key == b"0" * 24]
        if tick % 10 == 0:
            policy.visit([str(tick % 300).encode() * 24], 1, tick / 10)
    assert 6 <= len(named) <= 10
    assert all(18 < age < 30 for age in named)


def test_worth_tells_returning_chains_from_one_offs():
    policy = Reuse()
    for step in range(600):
        returning = policy.visit(traffic.chain(step % 10, 8), 1, step)
        one_off = policy.visit(traffic.chain(("once", step), 8), 1, step)
    assert 1 >= policy.worth(returning, 600) > 0.9
    assert 0.3 > policy.worth(one_off, 600) >= 0
    assert 0 <= policy.worth(Visit(-1e9), 600) < 0.1


def test_a_chunk_gains_value_as_its_usual_return_nears():
    curve, usual = Curve(), stage_of(60)
    curve.reached[: usual + 1] = [1000.0] * (usual + 1)
    curve.reused[usual] = 1000.0
    curve.refit()
    density = list(Outlook(curve, (), 0).density)
    wait = (STAGE_ENDS[usual - 1] + STAGE_ENDS[usual]) / 2
    assert density[0] == pytest.approx(1 / wait, rel=0.01)
    assert density[: usual + 1] == sorted(density[: usual + 1])
    assert density[usual + 1] < density[0] / 10


def test_requests_without_a_whole_chunk_and_repeated_keys_are_served():
    policy = Reuse()
    policy.ranking(4)
    for now, keys in enumerate([[], [b"a"] * 9, [b"b", b"a"], [b"a", b"b", b"a"], [b"c"] * 5] * 9):
        assert policy.visit(keys, 1, now).time == now


def test_history_is_bounded():
    history, rng = History(Model()), random.Random(0)
    for step in range(1000):
        history.visit([rng.randbytes(24) for _ in range(40)], step, limit=50)
    assert sum(map(len, history._stages)) == 50
    assert len(history._marks) == 50 * 6


def test_a_ranked_tail_costs_few_bytes():
    ranking, chunks = Reuse().ranking(10**6), tails(10_000)
    tracemalloc.start()
    for chunk in chunks:
        ranking.add(chunk)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / len(chunks) < 25
