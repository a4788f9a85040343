import pytest

from kvtier.tools.bench.options import MultiRound
from kvtier.tools.bench.results import Request
from kvtier.tools.bench.workloads.multi_round import schedules, surge_figures


@pytest.mark.parametrize("users", ["15", "30", "60"])
def test_arrivals_keep_up_the_rate_and_the_number_of_users(users):
    [schedule] = schedules(MultiRound(num_users=users, time=2000))
    spans = [(first, first + (turns - 1) * schedule.gap) for first, turns in schedule.arrivals()]
    sent = [first + n * schedule.gap for first, turns in schedule.arrivals() for n in range(turns)]
    assert min(sent) == 0
    assert sum(time < 2000 for time in sent) / 2000 == pytest.approx(2, rel=0.06)
    for moment in (100, 1000):
        assert abs(sum(start <= moment <= end for start, end in spans) - int(users)) <= 1


def test_qps_is_fixed_or_given_for_each_user_count():
    assert [s.gap for s in schedules(MultiRound(num_users="15,30"))] == [7.5, 15]
    assert [s.gap for s in schedules(MultiRound(num_users="15,30", qps="1,2"))] == [15, 15]


def test_a_surge_speeds_up_only_the_second_quarter():
    [schedule] = schedules(MultiRound(time=200, warmup=40, surge=3))
    walls, owns = [50, 80, 100, 120, 200], [50, 80, 140, 200, 280]
    assert [schedule.from_wall(wall) for wall in walls] == owns
    assert [schedule.to_wall(own) for own in owns] == walls


@pytest.mark.parametrize(("slow_until", "expected"), [(120, 0), (150, 30), (200, None)])
def test_recovery_is_when_latency_is_back(slow_until, expected):
    [schedule] = schedules(MultiRound(time=200, warmup=40, surge=3))
    requests = [Request(t, ttft=9 if 80 <= t < slow_until else 0.2) for t in range(40, 200)]
    figures = {figure.name: figure.value for figure in surge_figures(schedule, requests)}
    assert figures.get("recovered after") == expected
