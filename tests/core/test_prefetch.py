"""What is read from disk, when, and for whom."""

import string

import pytest

from kvtier.core.tiers.ops import Read
from kvtier.protocol import DISK, RAM
from tests.support.engines import FULL, RECURRENT, WINDOW, Engine, Request, on_disk
from tests.support.world import World

# Staging gets 14 pages of a pool of 20.
A, B, C, D, E = (letter * 6 for letter in "abcde")


@pytest.fixture
def world():
    world = World(pages=20, policy="lru")
    yield world
    for engine in world.engines:
        engine.die()
    world.check_nothing_leaked()


@pytest.fixture
def engine(world):
    return on_disk(Engine(world), A, B, C, D, E)


def test_reads_start_at_arrival_in_queue_order_and_stop_at_the_budget(world, engine):
    requests = [Request(engine, prompt) for prompt in (C, A, B, D)]
    world.run(0.1)
    assert world.reads == engine.keys(C) + engine.keys(A) + engine.keys(B)[:2]
    assert [(r.result.hit, r.result.ready) for r in requests] == [(6, 6), (6, 6), (6, 2), (6, 0)]
    assert world.cache.storage.holds.pins == 0


def test_a_prefetched_chunk_counts_for_the_tier_it_was_in_at_arrival(world, engine):
    engine.serve(A[:2])
    request = engine.ask(A)
    world.run(0.1)
    assert (request.result.ready, request.result.wait) == (6, 0)
    assert list(request.result.tiers) == [RAM] * 2 + [DISK] * 4


def test_a_lower_priority_number_is_read_first(world, engine):
    for prompt, priority in ((A, 2), (B, 0), (C, 1)):
        Request(engine, prompt, priority=priority)
    world.run()
    assert world.reads == engine.keys(B) + engine.keys(C) + engine.keys(A)[:2]


def test_a_load_from_the_back_of_the_queue_revokes_prefetches_and_all_still_hit(world, engine):
    requests = [engine.ask(prompt) for prompt in (A, B, C, D, E)]
    assert [request.finish().loaded for request in reversed(requests)] == [6] * 5


def test_an_aborted_request_passes_its_share_on_and_counts_as_wasted(world, engine):
    first, _, _ = [engine.ask(prompt) for prompt in (A, B, C)]
    first.close(completed=False)
    world.run()
    assert world.reads == engine.keys(A) + engine.keys(B) + engine.keys(C)
    assert world.cache.stats.prefetches["wasted"] == 6


def test_prefetches_count_as_on_time_or_late(world, engine):
    requests = [engine.ask(prompt) for prompt in (A, B, C)]
    requests[2].finish()
    assert world.cache.stats.prefetches == {"on_time": 2, "late": 4, "wasted": 0}


def test_a_long_queue_on_one_engine_does_not_hold_another_back(world, engine):
    for prompt in (A, B, C, D):
        engine.ask(prompt)
    latecomer = Engine(world, "second").ask(E)
    world.run(0.1)
    assert latecomer.result.ready == 6


def test_stores_go_on_while_prefetches_fill_their_budget(world, engine):
    for prompt in (A, B, C, D, E):
        engine.ask(prompt)
    assert all(job.whole for job in engine.serve(string.digits * 2).stores)
    assert engine.ask(string.digits * 2).result.hit == 20


def test_waiting_prefixes_are_safe_from_disk_eviction():
    world = World(pages=10, files=18, policy="lru")
    engine = on_disk(Engine(world), A, B, C)
    waiting = [engine.ask(prompt) for prompt in (A, B)]
    for prompt in (D, E, "f" * 6):
        engine.serve(prompt)
    assert world.cache.storage.disks.evictions >= 12
    assert [request.finish().loaded for request in waiting] == [6, 6]


@pytest.mark.parametrize("shards", [1, 4])
def test_a_prefix_larger_than_the_pool_streams_through_it(shards):
    world = World(pages=8)
    engine = on_disk(Engine(world, shards=shards), "x" * 40)
    assert engine.serve("x" * 40).loaded == 40


def test_chunks_go_to_the_device_as_they_land(world, engine):
    world.hangs = lambda op: isinstance(op, Read) and op.ref.key == engine.keys(A)[4]
    (job,) = engine.ask(A).load()
    world.run()
    assert [key for key, _ in job.wanted] == engine.keys(A)[4:]


def test_requests_that_share_a_prefix_share_one_read(world, engine):
    requests = [Request(each, A + "x") for each in (engine, engine, Engine(world, "second"))]
    world.run()
    assert [request.finish().loaded for request in requests] == [6, 6, 6]
    assert world.reads == engine.keys(A)


def test_what_the_device_holds_is_not_read(world, engine):
    assert engine.serve(A, start=4).loaded == 2
    assert world.reads == engine.keys(A)[4:]


def test_a_second_lookup_reads_what_the_device_has_lost_since(world, engine):
    request = engine.ask(A, start=4)
    request.look_up(start=1)
    world.run()
    assert world.reads == engine.keys(A)[4:] + engine.keys(A)[1:4]


def test_only_the_window_is_read_of_a_sliding_window_group(world):
    engine = on_disk(Engine(world, groups=(FULL, WINDOW)), A)
    assert engine.serve(A).loaded == 6
    assert sorted(world.reads) == sorted(engine.keys(A) + engine.keys(A, group=1)[4:])


@pytest.mark.fault(3)
def test_a_recurrent_hit_ends_where_its_state_was_saved(world):
    engine = Engine(world, groups=(FULL, RECURRENT))
    engine.serve("ab")
    engine.serve("abcdef")
    assert [engine.serve(prompt).loaded for prompt in ("abcdef", "abcd", "a")] == [6, 2, 0]


@pytest.mark.fault(3)
def test_two_layouts_of_equal_size_never_mix(world):
    Engine(world, groups=(FULL, WINDOW)).serve(A)
    assert Engine(world, "second", groups=(WINDOW, FULL)).ask(A).result.hit == 0


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (2, 3)])
def test_a_new_model_gets_all_the_memory_that_another_left(before, after):
    world = World(pages=48, segment=24, disks=0, policy="lru")
    old, new = Engine(world, pages=before), Engine(world, "new", "new model", pages=after)
    for prompt in [*string.ascii_letters, *string.ascii_letters[::2]]:
        old.serve(prompt, seconds=0.05)
    prompts = string.ascii_letters[: 48 // after - 1]
    for prompt in prompts:
        new.serve(prompt, seconds=0.05)
    assert [new.ask(prompt).result.hit for prompt in prompts] == [1] * len(prompts)


def test_small_chunks_staged_all_over_the_pool_do_not_shut_large_ones_out():
    world = World(pages=24, policy="lru")
    small, large = Engine(world), on_disk(Engine(world, "large", "large model", pages=8), "xy")
    for prompt in string.ascii_letters[:24]:
        small.serve(prompt, seconds=0.05)
    for prompt in string.ascii_letters[:24:4]:
        small.ask(prompt)
    assert large.serve("xy", seconds=6).loaded == 2


def test_a_waiting_request_hears_when_its_only_copy_is_evicted():
    world = World(pages=10, disks=0, policy="lru")
    engine = Engine(world)
    engine.serve("a" * 5)
    engine.serve("b" * 5)
    _, second = engine.ask("a" * 5), engine.ask("b" * 5)
    engine.serve("c" * 3, seconds=0.1)
    world.run(0.1)
    assert second.result.hit == second.finish().loaded == 2
