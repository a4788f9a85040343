from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.engine.scheduler.agreement import agreed
from kvtier.protocol import DISK, RAM, LookupResult, Wait


@st.composite
def results(draw):
    ends = sorted(draw(st.sets(st.integers(1, 8))))
    hit = max(ends, default=0)
    ready = draw(st.sampled_from([0, *ends]))
    waits = [Wait(hit, 0.0, draw(st.integers(1, 9)))] if ready < hit else []
    tiers = bytes([RAM] * ready + [DISK] * (hit - ready))
    return LookupResult(0, 0, hit, ready, waits=waits, tiers=tiers, ends=ends)


@settings(derandomize=True, database=None)
@given(st.lists(results(), min_size=2, max_size=3))
def test_every_hit_on_offer_is_one_that_each_machine_has(machines):
    result = agreed(machines)
    common = [end for end in range(9) if all(end in each.ends for each in machines)]
    assert result.hit == max(common, default=0) == len(result.tiers)
    assert {result.ready, *(wait.hit for wait in result.waits)} <= {0, *common}
    assert all(result.ready <= each.ready for each in machines)
    late = [each.wait for each in machines if each.ready < result.hit]
    assert result.wait == max(late, default=0.0)
