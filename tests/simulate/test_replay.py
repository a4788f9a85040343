from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.eviction.lru import Lru
from kvtier.tools.simulate.compare import POLICY_NAMES, compare
from kvtier.tools.simulate.replay import Hits, replay
from tests.core import traffic


def turns(names: str, length: int = 2):
    return [traffic.request(0, traffic.chain(name, length)) for name in names]


def test_lru_trims_tails_and_the_disk_serves_the_rest():
    assert replay(turns("aba"), Lru(), 3) == Hits(prompt=6, ram=1)
    assert replay(turns("aba"), Lru(), 3, 4) == Hits(prompt=6, ram=1, disk=1)


def test_requests_with_one_timestamp_keep_their_order():
    assert replay(turns("abacab", length=1), Lru(), 2).ram == 2


def test_belady_keeps_what_returns_soonest():
    (result,) = compare(turns("abcabcabc"), ["belady"], [4])
    assert result.hit_rate == 4 / 9


def test_vllms_best_stores_at_the_second_sighting_when_most_prompts_come_once():
    (result,) = compare(turns("abcadeafgahi"), ["vllm"], [2])
    assert (result.hit_rate, result.store_threshold) == (2 / 12, 2)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=1), st.integers(0, 30))
def test_no_policy_beats_belady_and_all_agree_when_everything_fits(chains, capacity):
    requests = [traffic.request(now, traffic.chain(*shape)) for now, shape in enumerate(chains)]
    rates = {row.policy: row.hit_rate for row in compare(requests, POLICY_NAMES, [capacity])}
    assert rates["belady"] == max(rates.values())
    assert len({row.hit_rate for row in compare(requests, POLICY_NAMES, [30])}) == 1
