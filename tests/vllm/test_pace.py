import pytest

from kvtier.vllm.pace import Pace


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("kvtier.vllm.pace.time", type("Time", (), {"monotonic": lambda: now[0]}))
    return now


def test_overlapping_steps_are_timed_from_the_end_of_the_one_before(clock):
    pace = Pace()
    assert pace.worth_waiting(100, 1, others=0)
    pace.step_scheduled(1000, False)
    pace.step_scheduled(1000, False)
    for _ in range(2):
        clock[0] += 1
        pace.step_done()
    assert pace.worth_waiting(1.9, 2000, others=0)
    assert not pace.worth_waiting(2.1, 2000, others=0)
    assert pace.worth_waiting(3.9, 2000, others=1)


def test_an_engine_is_stalled_only_while_no_step_computes(clock):
    pace = Pace()
    pace.step_scheduled(1000, False)
    pace.step_scheduled(0, True)
    clock[0] += 5
    pace.step_done()
    pace.step_scheduled(0, True)
    clock[0] += 2
    pace.step_scheduled(1, False)
    assert pace.stalled == 2
