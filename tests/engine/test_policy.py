from types import SimpleNamespace

import pytest

from kvtier.engine.scheduler import prefill_speed, stalls
from kvtier.engine.scheduler.policy import worth_waiting
from kvtier.engine.scheduler.prefill_speed import PrefillSpeed
from kvtier.engine.scheduler.stalls import StallTimer


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    for module in (prefill_speed, stalls):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


def test_overlapping_steps_are_timed_from_the_end_of_the_one_before(clock):
    speed = PrefillSpeed()
    assert worth_waiting(speed, 100, 1, others=0)
    speed.step_scheduled(1000)
    speed.step_scheduled(1000)
    for _ in range(2):
        clock[0] += 1
        speed.step_done()
    assert worth_waiting(speed, 1.9, 2000, others=0)
    assert not worth_waiting(speed, 2.1, 2000, others=0)
    assert worth_waiting(speed, 3.9, 2000, others=1)


def test_an_engine_is_stalled_only_while_no_step_computes(clock):
    speed = PrefillSpeed()
    timer = StallTimer(speed)

    def schedule(tokens, waiting_for_kv):
        speed.step_scheduled(tokens)
        timer.step_scheduled(waiting_for_kv)

    schedule(1000, False)
    schedule(0, True)
    clock[0] += 5
    speed.step_done()
    schedule(0, True)
    clock[0] += 2
    schedule(1, False)
    assert (timer.take(), timer.take()) == (2, 0)
