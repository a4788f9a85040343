import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.tiers.write_budget import WriteBudget

DAY = 86_400


def admitted(per_day: int, times: range | list[int]) -> list[tuple[int, float]]:
    """The time and worth of what is admitted, of one byte of random worth at each time."""
    budget, rng = WriteBudget(per_day, 0), random.Random(0)
    offers = [(time, rng.random()) for time in times]
    return [(time, worth) for time, worth in offers if budget.admit(1, worth, time)]


@settings(derandomize=True, deadline=None)
@given(
    per_day=st.integers(0, 100),
    bursts=st.lists(
        st.tuples(st.integers(0, DAY // 2), st.integers(1, 40), st.floats(0, 1)), max_size=30
    ),
)
def test_no_24_hours_exceed_the_budget(per_day, bursts):
    budget, now, writes = WriteBudget(per_day, 0), 0, []
    for gap, size, worth in bursts:
        now += gap
        writes += [(now, size) for _ in range(20) if budget.admit(size, worth, now)]
        assert sum(size for time, size in writes if time >= now - DAY) <= per_day


@pytest.mark.parametrize("chunks", [1, 3, 1000])
def test_the_first_chunk_is_admitted_at_once(chunks):
    assert WriteBudget(chunks * 4096, 100).admit(4096, 0.01, 100)


def test_light_demand_is_all_admitted():
    times = range(0, 3 * DAY, 300)
    assert len(admitted(1000, times)) == len(times)


def test_heavy_demand_spends_the_budget_on_the_worthiest():
    writes = admitted(1000, range(0, 3 * DAY, 10))  # room for the best 12%
    assert 2700 < len(writes) <= 3000
    assert sum(worth > 0.8 for _, worth in writes) > 0.85 * len(writes)


def test_demand_in_office_hours_uses_most_of_the_budget():
    writes = admitted(1000, [time for time in range(0, 3 * DAY, 5) if time % DAY < DAY / 3])
    assert sum(time >= DAY for time, _ in writes) > 0.6 * 2000
