"""Faults on the pure core. The fake world checks every copy for wrong bytes."""

import itertools

import pytest

from kvtier import protocol
from kvtier.core.tiers.ops import Outcome, Probe, Read, Wipe, Write
from kvtier.protocol.geometry import Group
from tests.support.engines import CHUNK, Engine, Request, on_disk
from tests.support.world import World

A, B, C, D = (letter * 6 for letter in "abcd")


def missed(world):
    return world.cache.stats.traces[-1].missed


def file_of(world, key):
    return next(name for name in world.disks[0] if name.key == key)


@pytest.mark.fault(2)
def test_a_paused_reader_keeps_its_bytes_while_the_pool_churns_and_is_cleared():
    world = World(pages=16)
    engine = Engine(world)
    engine.serve("ab")
    (job,) = engine.ask("ab").load()
    job.paused = True
    churner = Engine(world, "churner")
    for letter in "stuvwxyz":
        churner.serve(letter * 6, seconds=10)
    world.clear("ram")
    churner.serve("r" * 16)
    job.paused = False
    world.run()
    assert job.whole


@pytest.mark.fault(2)
def test_a_store_cut_short_leaves_only_what_was_copied():
    world = World(pages=64)
    engine = Engine(world)
    request = engine.ask(A)
    (job,) = request.store()
    world.step_cache()
    job.work(most=2)
    request.close()
    assert engine.serve(A).loaded == 2
    world.check_nothing_leaked()


@pytest.mark.fault(2)
def test_a_corrupt_file_is_a_counted_miss_and_is_written_again():
    world = World()
    engine = on_disk(Engine(world), A)
    world.disks[0][file_of(world, engine.keys(A)[3])] = None
    request = engine.ask(A)
    world.run(0.1)
    assert request.finish().loaded == 3
    assert missed(world) == {"failed its checksum": 3 * CHUNK + 1}
    world.clear("ram")
    assert engine.serve(A).loaded == 6


@pytest.mark.fault(2)
@pytest.mark.parametrize("during", ["store", "write", "read"])
def test_nothing_that_was_cleared_comes_back(during):
    world = World(pages=64)
    engine = Engine(world)
    if during == "read":
        on_disk(engine, A)
    world.hangs = lambda op: True
    request = engine.ask(A)
    (job,) = request.store()
    job.paused = during == "store"
    world.run()
    world.clear()
    job.paused, world.hangs = False, lambda op: False
    world.run()
    request.close()
    world.check_nothing_leaked()
    assert (list(world.index), world.disks) == ([], [{}])


@pytest.mark.fault(4)
def test_four_prefixes_of_six_all_load_through_eight_slots():
    world = World(pages=8)
    engine = on_disk(Engine(world), A, B, C, D)
    requests = [engine.ask(prompt) for prompt in (A, B, C, D)]
    for request in requests:
        request.load()
    world.run()
    assert [request.loaded for request in requests] == [6] * 4


@pytest.mark.fault(4)
def test_a_file_deleted_after_the_lookup_fails_one_load_at_once():
    world = World(pages=4)
    engine = on_disk(Engine(world), A)
    request = engine.ask(A)
    del world.disks[0][file_of(world, engine.keys(A)[4])]
    (job,) = request.load()
    world.run()
    assert job.failed
    assert engine.ask(A).result.hit == 4


@pytest.mark.fault(4)
def test_a_read_that_never_returns_costs_one_deadline_while_ram_hits_go_on():
    world = World()
    engine = on_disk(Engine(world), A, B)
    engine.serve(B)
    world.hangs = lambda op: isinstance(op, Read)
    stuck = engine.ask(A)
    (job,) = stuck.load()
    assert engine.serve(B).loaded == 6
    world.run(world.config.timeout + 0.1)
    assert job.failed
    stuck.close()
    assert engine.serve(A).loaded == 0
    assert world.cache.storage.holds.pins == 6
    world.check_nothing_leaked()


@pytest.mark.parametrize(("timeout", "deadline"), [(2, 1), (5, 1), (30, 6)])
def test_a_hung_remote_lookup_costs_a_fifth_of_the_timeout_or_a_second_once(timeout, deadline):
    world = World(remote=True, timeout=timeout)
    engine = Engine(world)
    world.run()
    world.hangs = lambda op: isinstance(op, Probe)
    first = engine.ask(A)
    world.run(deadline - 0.2)
    assert first.result is None
    world.run(0.4)
    assert first.result.hit == 0
    assert engine.ask(B).result.hit == 0


@pytest.mark.fault(6)
def test_a_thousand_cancels_leave_nothing_behind():
    world = World(pages=20)
    engine = on_disk(Engine(world, shards=2), A, B, C, D)
    baseline = set(world.index)
    stages = itertools.cycle(["queued", "prefetching", "loading", "offering", "awaiting"])
    for batch in range(100):
        world.hangs = lambda op, slow=batch % 2: slow
        requests = []
        for stage, prompt in zip(stages, [A, B, C, D, A + "x"] * 2, strict=False):
            fields = {"offering": {"offers": str(batch)}, "awaiting": {"awaits": str(batch)}}
            requests.append(request := Request(engine, prompt, **fields.get(stage, {})))
            if stage != "queued":
                world.step_cache()
            if stage == "loading":
                request.load()
        world.step_cache()
        for request in requests:
            request.close(completed=False)
        world.run()
    assert not world.cache.tickets.handoffs.leases
    world.check_nothing_leaked()
    assert set(world.index) == baseline


@pytest.mark.fault(7)
def test_a_slow_disk_is_known_before_the_first_request_and_queues_add_up():
    world = World()
    on_disk(Engine(world), A, B).die()
    world.restart()
    world.hangs = lambda op: isinstance(op, Read)
    engine = Engine(world)
    world.run()
    world.now += 2  # the two reads that measure it take a second each
    world.hangs = lambda op: False
    world.run()
    world.hangs = lambda op: True
    first, second = Request(engine, A), Request(engine, B)
    world.run()
    assert (first.result.wait, second.result.wait) == pytest.approx((6, 12))


@pytest.mark.fault(7)
def test_a_load_gives_up_on_a_slow_disk_when_its_patience_ends():
    world = World()
    engine = on_disk(Engine(world), A)
    world.hangs = lambda op: True
    (job,) = engine.ask(A).load(read_timeout=1)
    world.run(0.8)
    assert not job.failed
    world.run(0.4)
    assert job.failed


@pytest.mark.fault(7)
def test_conversations_cycling_through_twice_the_ram_still_hit_it():
    world = World(pages=64, disks=0)
    engine = Engine(world)
    prompts = [chr(65 + user) * 4 for user in range(32)]
    loaded = [engine.serve(prompt, seconds=0.2).loaded for prompt in prompts * 12]
    assert sum(loaded[-128:]) > 0.3 * 4 * 128


@pytest.mark.fault(9)
def test_files_that_could_not_be_deleted_go_when_the_disk_is_back():
    world = World()
    on_disk(Engine(world), A)
    world.outcome = lambda op: Outcome.ERROR if isinstance(op, Wipe | Write) else Outcome.OK
    world.clear()
    world.run(10)
    assert len(world.disks[0]) == 6
    world.check_nothing_leaked()
    assert world.disks == [{}]


@pytest.mark.fault(10)
def test_a_chunk_lost_on_one_shard_shortens_the_hit_for_all():
    world = World(pages=64)
    engine = on_disk(Engine(world, shards=4), A)
    del world.disks[0][file_of(world, engine.keys(A, shard=1)[2])]
    request = engine.ask(A)
    world.run(0.1)
    assert request.finish().loaded == 2


@pytest.mark.fault(10)
def test_another_number_of_shards_misses_cleanly():
    world = World(pages=64)
    Engine(world, shards=2).serve(A)
    assert Engine(world, "wider", shards=4).serve(A).loaded == 0


@pytest.mark.fault(12)
def test_a_miss_across_namespaces_names_the_field_that_differs():
    world = World()
    Engine(world).serve(A)
    Engine(world, "second", model="other weights").serve(A)
    assert missed(world) == {"another namespace": 6 * CHUNK + 1}
    assert world.cache.stats.traces[-1].differing_fields == ["weights"]


def test_each_miss_has_its_reason():
    world = World(pages=6, disks=0)
    engine, whole = Engine(world), 6 * CHUNK + 1
    engine.serve(A)
    assert missed(world) == {"never stored": whole}
    engine.serve(B)
    engine.serve(A)
    assert missed(world) == {"evicted": whole}
    world.clear()
    engine.serve(A)
    assert missed(world) == {"cleared": whole}
    engine.ask(A + "x").begin(declined=True)
    world.run()
    assert missed(world) == {"cheaper to recompute": 6 * CHUNK, "never stored": CHUNK + 1}


@pytest.mark.fault(14)
def test_a_request_that_resumes_is_counted_once():
    world = World()
    request = Engine(world).ask(A)
    request.begin()
    request.look_up()
    request.begin()
    world.run()
    assert sum(world.cache.stats.of_engine("engine").tokens.values()) == request.tokens


@pytest.mark.fault(13)
def test_an_empty_load_and_a_tail_beyond_its_links_are_harmless():
    world = World()
    engine = Engine(world)
    engine.serve("a")
    world.cache.handle(engine.lanes[0, protocol.Load], protocol.Load(99, 99, []), world.now)
    world.tick()
    odd = protocol.Lookup(99, engine.prefix_hashes("a"), limit=10 * CHUNK, tail_end=20 * CHUNK)
    world.cache.handle(engine.peer, odd, world.now)
    assert engine.serve("a").loaded == 1


@pytest.mark.fault(13)
def test_block_sizes_with_no_workable_chunk_are_refused():
    groups = tuple(Group(2**24 - n) for n in range(64))
    with pytest.raises(protocol.ProtocolError, match="block sizes"):
        World().cache.handle(0, protocol.SchedulerHello("", "", "", "", {}, groups, 1), 0)
