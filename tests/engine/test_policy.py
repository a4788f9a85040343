import random
from types import SimpleNamespace

import pytest

from kvtier.engine.scheduler import pauses, prefill_speed, stalls
from kvtier.engine.scheduler.pauses import Pauses
from kvtier.engine.scheduler.policy import Option, best
from kvtier.engine.scheduler.prefill_speed import Batch, PrefillSpeed
from kvtier.engine.scheduler.stalls import StallTimer


class Clock:
    now = 100.0

    def step(self, speed, batch, seconds):
        speed.step_scheduled(batch)
        self.now += seconds
        speed.step_done()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (pauses, prefill_speed, stalls):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_overlapping_steps_are_timed_from_the_end_of_the_one_before(clock):
    speed = PrefillSpeed()
    for _ in range(3):
        speed.step_scheduled(Batch([range(1000)]))
    for _ in range(3):
        clock.now += 1
        speed.step_done()
    assert speed.seconds_for(0, 2000) == pytest.approx(2)


@pytest.mark.parametrize("seed", range(20))
def test_decoding_short_suffixes_and_pauses_do_not_dilute_the_speed(clock, seed):
    rng, speed = random.Random(seed), PrefillSpeed()
    decodes = rng.choice([1, 20, 200, 500])

    def step(tokens, pause=0):
        batch = Batch([range(tokens)] if tokens else [], decodes)
        clock.step(speed, batch, 0.01 + decodes * 0.0003 + tokens / 20_000 + pause)

    step(2048, pause=30)  # a warm-up
    for _ in range(3):
        step(0)
        step(2048)
    for _ in range(300):
        step(rng.choice([0, 0, 0, 2, 150, 300]))
    step(2048, pause=1)
    assert speed.seconds_for(0, 20_000) == pytest.approx(1, rel=0.01)


def test_deep_tokens_cost_what_they_were_measured_to_and_shallow_ones_too(clock):
    def true_seconds(start, end):
        return (end - start) / 20_000 * (1 + (start + end) / 2 / 30_000)

    speed = PrefillSpeed()
    for start in range(0, 131_072, 4096):
        clock.step(speed, Batch([range(start, start + 4096)]), true_seconds(start, start + 4096))
    for start, end in [(0, 3000), (0, 20_000), (60_000, 70_000), (0, 130_000)]:
        assert speed.seconds_for(start, end) == pytest.approx(true_seconds(start, end), rel=0.25)
    # Past what was measured, it errs towards computing.
    assert speed.seconds_for(900_000, 1_000_000) < true_seconds(900_000, 1_000_000)


def test_a_given_speed_is_kept(clock):
    speed = PrefillSpeed(100)
    clock.step(speed, Batch([range(1000)]), 0.001)
    assert speed.seconds_for(500, 700) == 2


def test_until_the_speed_is_known_the_longest_hit_is_taken():
    assert best(PrefillSpeed(), 0, [Option(256, 0), Option(512, 1000)]).end == 512


@pytest.mark.parametrize("seed", range(200))
def test_the_split_that_is_chosen_is_the_soonest_and_never_later_than_a_miss(seed):
    rng, speed = random.Random(seed), PrefillSpeed(1000)
    start, tokens = rng.randrange(3000), 10_000
    options = [Option(rng.randrange(tokens), rng.uniform(0.02, 9)) for _ in range(rng.randrange(5))]

    def first_token(option):
        return option.seconds + (tokens - max(start, option.end)) / 1000

    soonest = min(map(first_token, [Option(start, 0), *options]))
    assert first_token(best(speed, start, options)) == pytest.approx(soonest)


def test_a_server_that_never_answers_takes_a_tenth_of_the_engines_time_at_most(clock):
    def wait(seconds):
        clock.now += seconds

    limit, began = Pauses(), clock.now
    for _ in range(1000):
        before = clock.now
        limit.pause(wait, lambda: False)
        assert clock.now - before < 0.0201
        clock.now += 0.01
    assert 10.5 < clock.now - began < 11.03


def test_an_engine_is_stalled_only_while_no_step_computes(clock):
    speed = PrefillSpeed()
    timer = StallTimer(speed)

    def schedule(decodes, waiting_for_kv):
        speed.step_scheduled(Batch(decodes=decodes))
        timer.step_scheduled(waiting_for_kv)

    schedule(1000, False)
    schedule(0, True)
    clock.now += 5
    speed.step_done()
    schedule(0, True)
    clock.now += 2
    schedule(1, False)
    assert (timer.take(), timer.take()) == (2, 0)
