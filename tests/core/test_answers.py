"""What a ticket is told, and when: the waits for each split, a growing hit, and remote lookups."""

import pytest

from kvtier.core.index.pages import PAGE_BYTES
from kvtier.core.tiers.ops import Outcome, Probe, Read
from tests.support.engines import CHUNK, FULL, WINDOW, Engine, Request, on_disk
from tests.support.world import World


def only_on_the_remote(engine, *prompts):
    for prompt in prompts:
        engine.serve(prompt)
    engine.world.clear("ram", "disk")
    engine.world.run(0.05)


def hang(world, kind):
    world.hangs = lambda op: isinstance(op, kind)


def answer_probes(world, seconds):
    """Each round of them takes so long."""
    world.tick(seconds)
    for op in [op for op in world.ops if isinstance(op, Probe)]:
        world.complete(op)
    world.run()


def refresh(request, start=0):
    request.refresh(start)
    request.world.deliver(request.engine.peer)


def test_each_split_before_a_slower_tier_has_its_own_wait():
    world = World(pages=32, remote=True)
    engine = Engine(world)
    only_on_the_remote(engine, "a" * 9)
    on_disk(engine, "a" * 5)
    engine.serve("aa")
    hang(world, Read)
    result = engine.ask("a" * 9).result
    storage = world.cache.storage
    disk, remote = 3 * PAGE_BYTES / storage.disks.read_speed, PAGE_BYTES / storage.remote.read_speed
    assert (result.ready, [wait.hit for wait in result.waits]) == (2, [5, 9])
    assert [wait.reading for wait in result.waits] == pytest.approx([disk, disk + 4 * remote])
    assert [wait.queued for wait in result.waits] == [0, 0]


def test_only_the_reads_of_other_prefixes_count_as_a_queue():
    world = World(pages=32)
    engine = on_disk(Engine(world), "a" * 4, "b" * 4)
    hang(world, Read)
    first, same, other = (engine.ask(letter * 4).result.waits[-1] for letter in "aab")
    assert first == same and first.queued == 0
    assert other.queued == pytest.approx(first.reading)


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW)])
def test_a_refresh_is_answered_at_once_with_what_has_been_stored_since(groups):
    world = World(pages=64)
    engine, other = Engine(world, groups=groups), Engine(world, "other", groups=groups)
    world.run()
    waiting = engine.ask("a" * 6)
    refresh(waiting)
    assert engine.no_news == [waiting.ticket]
    other.serve("a" * 6)
    assert waiting.result.hit == 0  # no tick has passed
    refresh(waiting)
    assert waiting.result.hit == 6 and len(engine.no_news) == 1


def test_what_the_device_has_gained_is_neither_waited_for_nor_read():
    world = World(pages=32)
    engine = on_disk(Engine(world), "a" * 20)
    hang(world, Read)
    waiting = engine.ask("a" * 20)
    whole = waiting.result.wait
    refresh(waiting, start=15)
    assert waiting.result.wait == pytest.approx(whole / 4)
    world.hangs = lambda op: False
    world.run()
    assert not set(world.reads) & set(engine.keys("a" * 20)[6:15])


def test_a_hit_grows_when_another_node_stores_its_prefix():
    world = World(pages=32, remote=True)
    engine = Engine(world)
    only_on_the_remote(engine, "a" * 6)
    stored, world.remote = world.remote, {}
    world.restart()
    waiting = Engine(world).ask("a" * 6)
    assert waiting.result.hit == 0
    world.remote = stored
    world.run(1)
    assert (waiting.result.hit, waiting.result.ready) == (6, 6)


def test_a_request_that_queues_for_long_asks_the_remote_ever_more_rarely():
    world, probes = World(remote=True), []
    world.outcome = lambda op: probes.append(isinstance(op, Probe)) or Outcome.OK
    Engine(world).ask("a" * 6)
    world.run(120, tick=0.25)
    assert 5 <= sum(probes) <= 10


def burst(count):
    world = World(pages=4 * count, disks=0, remote=True)
    prompts = [f"{chr(256 + n)}a" for n in range(count)]
    only_on_the_remote(Engine(world), *prompts)
    world.restart()
    engine = Engine(world)
    hang(world, Probe)
    requests = [Request(engine, prompt) for prompt in prompts]
    world.run()
    return world, requests


def test_a_burst_of_lookups_is_answered_in_order_and_whole():
    world, requests = burst(300)
    for _ in range(38):
        answer_probes(world, 0.1)
        answered = [request.result is not None for request in requests]
        assert answered == sorted(answered, reverse=True)
    assert [request.result.hit for request in requests] == [2] * 300
    assert world.cache.storage.remote.shed["lookup"] == 0


def test_lookups_that_wait_past_the_timeout_are_counted_and_tried_again():
    world, requests = burst(100)
    for _ in range(6):
        answer_probes(world, 0.9)
    shed = [request for request in requests if request.result and not request.result.hit]
    assert len(shed) == world.cache.storage.remote.shed["lookup"] > 40
    shed[0].begin()
    world.run()
    assert world.cache.stats.traces[-len(shed)].missed == {"too late": 2 * CHUNK + 1}
    world.hangs = lambda op: False
    world.run(60, tick=0.5)
    assert shed[1].result.hit == 2


def test_lookups_that_queue_for_a_remote_that_goes_down_are_counted():
    world, requests = burst(20)
    world.run(1.2)
    remote = world.cache.storage.remote
    assert all(request.result.hit == 0 for request in requests)
    assert (remote.errors["timeout"], remote.shed["lookup"]) == (8, 12)


def test_a_probe_that_stopped_early_goes_on():
    world = World(pages=32, disks=0, remote=True)
    only_on_the_remote(Engine(world), "a" * 9)
    world.restart()
    hang(world, Probe)
    request = Engine(world).ask("a" * 9)
    (probe,) = world.ops
    del probe.rows[4:]
    answer_probes(world, 0.6)
    assert request.result is None
    answer_probes(world, 0.1)
    assert request.result.hit == 9


def test_an_engine_is_told_not_to_pause_for_a_slow_remote():
    world = World(remote=True)
    engine = Engine(world)
    world.run()
    hang(world, Probe)
    engine.ask("a")
    assert not engine.no_news
    answer_probes(world, 0.05)
    assert engine.no_news == [] and engine.ask("b").ticket in engine.no_news


def test_writes_that_never_get_their_turn_are_counted():
    world = World(pages=16, disks=0, remote=True)
    engine, remote = Engine(world), world.cache.storage.remote
    world.hangs = lambda op: op.tier == remote.number and not isinstance(op, Probe)
    for letter in "abcd":
        engine.serve(letter * 8)
    assert remote.shed["write"] == 32 - remote.pending_writes > 0
