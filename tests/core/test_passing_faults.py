"""Faults that pass cost recomputation while they last, and nothing after."""

import pytest
from msgspec.structs import replace

from kvtier.core.tiers.ops import Outcome, Purge, Read, Scan, Wipe, Write
from kvtier.protocol.geometry import Group
from tests.support.engines import FULL, WINDOW, Engine, on_disk
from tests.support.recount import recount
from tests.support.world import World

A = "a" * 8


def only(kind, outcome):
    return lambda op: outcome if isinstance(op, kind) else Outcome.OK


@pytest.mark.fault(19)
@pytest.mark.parametrize("fault", ["stall", "error"])
def test_reads_that_fail_for_a_while_lose_no_file(fault):
    world = World()
    engine = on_disk(Engine(world), A)
    files = dict(world.disks[0])
    world.hangs = lambda op: fault == "stall" and isinstance(op, Read)
    world.outcome = only(Read, Outcome.ERROR if fault == "error" else Outcome.OK)
    request = engine.ask(A)
    (job,) = request.load()
    world.run(6)
    assert job.failed or request.result.hit == 0
    world.hangs, world.outcome = lambda op: False, lambda op: Outcome.OK
    world.run(5)
    assert request.result.hit == 8 or request.loads
    request.close()
    world.clear("ram")
    assert engine.serve(A).loaded == 8 and world.disks[0] == files and not world.deleted


@pytest.mark.fault(19)
def test_a_stall_does_not_make_the_disk_look_slow_afterwards():
    world = World()
    engine = on_disk(Engine(world), A, "b" * 8)
    world.hangs = lambda op: isinstance(op, Read)
    engine.ask(A).close()
    world.run(6)
    world.hangs = lambda op: False
    world.run(0.1)
    world.hangs = lambda op: isinstance(op, Read)
    assert engine.ask("b" * 8).result.wait < 0.1


@pytest.mark.fault(19)
def test_a_file_that_never_reads_is_replaced_when_its_chunk_is_stored_again():
    world = World()
    engine = on_disk(Engine(world), A)
    bad, written = engine.keys(A)[3], len(world.writes)

    def bad_sector(op):
        unreadable = (
            isinstance(op, Read) and op.ref.key == bad and bad not in world.writes[written:]
        )
        return Outcome.ERROR if unreadable else Outcome.OK

    world.outcome = bad_sector
    request = engine.ask(A)
    world.run(0.1)
    assert request.finish().loaded == 3
    world.clear("ram")
    assert engine.serve(A).loaded == 8 and len(world.disks[0]) == 8


@pytest.mark.fault(20)
def test_another_store_takes_over_from_a_worker_that_is_stopped():
    world = World(pages=64, disks=0)
    stopped, other = Engine(world), Engine(world, "other")
    (stuck,) = stopped.ask("ab").store()
    stuck.paused = True
    world.run()
    (job,) = other.ask("acd").store()
    world.run()
    assert not job.ended, "it must not report a chunk that it has not seen land"
    world.run(0.5)
    assert job.whole and other.serve("acd").loaded == 3
    stuck.paused = False
    world.run()
    assert other.serve("ab").result.hit == 2 and world.index.ram.chunks == 4


def test_workers_with_the_same_kv_copy_it_once():
    world = World(pages=64, disks=0)
    engines = [Engine(world, str(number)) for number in range(4)]
    requests = [engine.ask(A) for engine in engines]
    jobs = [job for request in requests for job in request.store()]
    copies, write = [], world.pool.write
    world.pool.write = lambda user, content: (copies.append(content), write(user, content))
    world.run()
    assert all(job.whole for job in jobs) and len(copies) == 8


@pytest.mark.fault(20)
@pytest.mark.parametrize("outcome", [Outcome.OK, Outcome.ERROR, Outcome.CORRUPT])
def test_a_chunk_that_is_stored_while_it_is_read_is_kept_however_the_read_ends(outcome):
    world = World()
    engine = on_disk(Engine(world), "a")
    world.hangs, world.outcome = lambda op: isinstance(op, Read), only(Read, outcome)
    request = engine.ask("a")
    request.result.stored = 0
    request.store()
    world.run()
    world.hangs = lambda op: False
    request.close()
    world.run()
    assert engine.ask("a").result.ready == 1
    assert engine.serve("a").loaded == 1
    world.clear("ram")
    world.outcome = lambda op: Outcome.OK
    world.run(2)
    assert engine.serve("a").loaded == 1


@pytest.mark.fault(21)
@pytest.mark.parametrize(("placement", "least", "most"), [("prefix", 0.7, 0.8), ("stripe", 0, 0.2)])
def test_a_lost_disk_of_four_takes_a_quarter_of_whole_prompts_and_they_return_with_it(
    placement, least, most
):
    world = World(pages=64, disks=4, files=10**4, disk_placement=placement)
    prompts = ["s" + chr(65 + user) * 11 for user in range(40)]
    engine = on_disk(Engine(world, shards=2, groups=(FULL, WINDOW)), *prompts)
    files = [dict(disk) for disk in world.disks]

    def hit_share():
        hits = 0
        for prompt in prompts:
            request = engine.ask(prompt)
            world.run(0.1)
            hits += request.result.hit == 12
            request.close()
        return hits / len(prompts)

    holds_the_opening = next(n for n, disk in enumerate(files) for ref in disk if not ref.parent)
    world.unplugged.add((holds_the_opening + 1) % 4)
    assert least <= hit_share() <= most
    world.unplugged.clear()
    world.run(5)
    assert hit_share() == 1 and world.disks == files


@pytest.mark.fault(21)
def test_a_disk_that_was_away_during_a_clear_comes_back_empty():
    world = World(disks=2)
    engine = on_disk(Engine(world), A)
    world.unplugged.add(0)
    engine.ask(A).close()
    world.clear()
    world.run(3)
    assert world.disks[0]
    world.check_nothing_leaked()
    assert world.disks == [{}, {}] and engine.serve(A).loaded == 0


@pytest.mark.fault(2)
@pytest.mark.parametrize("during", [Scan, Wipe])
def test_a_clear_during_recovery_takes_the_old_files_and_spares_what_is_stored_after_it(during):
    world = World()
    on_disk(Engine(world), A, "b" * 8).die()
    world.restart()
    engine = Engine(world)
    world.hangs = lambda op: isinstance(op, during) and getattr(op, "cursor", 2) > 1
    world.run()
    world.clear()
    assert engine.serve("b" * 8).loaded == 0
    world.check_nothing_leaked()
    assert {name.key for name in world.disks[0]} == set(engine.keys("b" * 8))


def test_a_scan_that_fails_is_taken_up_again():
    world = World()
    on_disk(Engine(world), A).die()
    world.restart()
    world.outcome = only(Scan, Outcome.ERROR)
    world.run(1)
    world.outcome = lambda op: Outcome.OK
    world.run(5)
    assert Engine(world).serve(A).loaded == 8


def test_windows_in_the_middle_of_a_prefix_are_evicted_before_it_also_after_a_restart():
    world = World(pages=32, files=24, policy="lru")
    engine = Engine(world, groups=(FULL, WINDOW))
    for length in (2, 4, 6, 8):
        engine.serve("a" * length, seconds=1)
    engine.die()
    world.restart()
    engine.connect()
    world.run(2)
    assert engine.serve(A, seconds=1).loaded == 8
    engine.serve("b" * 12, seconds=1)
    world.clear("ram")
    assert world.cache.storage.disks.evictions == 6 and engine.serve(A).loaded == 8


@pytest.mark.fault(19)
def test_a_failed_scan_does_not_shrink_a_quota_that_counts_the_recovered_files():
    world = World(files=100)
    on_disk(Engine(world), *(letter * 10 for letter in "abcdefghij")).die()
    world.config = replace(world.config, disk_bytes=world.config.disk_bytes // 2)
    world.config = replace(world.config, recovered_share=0.5)
    world.restart()
    world.outcome = only(Scan, Outcome.ERROR)
    world.run(1)
    world.outcome = lambda op: Outcome.OK
    world.run(5)
    assert len(world.disks[0]) == world.index.disk.chunks == 100


@pytest.mark.fault(9)
def test_writes_go_on_while_cleared_files_cannot_be_purged():
    world = World()
    world.outcome = only(Purge, Outcome.ERROR)
    world.clear()
    engine = Engine(world)
    for letter in "abcdef":
        engine.serve(letter * 4, seconds=1)
    assert len(world.disks[0]) == 24


@pytest.mark.fault(9)
def test_a_file_that_cannot_be_deleted_holds_up_no_other():
    world = World(files=8, policy="lru")
    engine = on_disk(Engine(world), A)
    world.undeletable.add(engine.keys(A)[-1])
    for prompt in ("b" * 8, A[:7]):
        engine.serve(prompt, seconds=3)
    assert {name.key for name in world.disks[0]} >= set(engine.keys(A[:7]))
    assert len(world.cache.storage.disks.tiers[0].deletions) == 1
    world.check_nothing_leaked()


@pytest.mark.fault(9)
def test_a_full_disk_is_wiped_at_once_and_written_again():
    world = World()
    engine = on_disk(Engine(world), A)
    world.outcome = only(Write, Outcome.FULL)
    engine.serve("b")
    world.outcome = lambda op: Outcome.OK
    world.clear()
    world.run()
    engine.serve("c" * 3)
    assert len(world.disks[0]) == 3


@pytest.mark.fault(20)
def test_a_decoder_does_not_wait_for_a_stopped_store_of_a_chunk_that_is_there():
    world = World(pages=64, disks=0)
    (stuck,) = Engine(world, "stopped").ask("a").store()
    stuck.paused = True
    prefiller = Engine(world, "prefiller").ask("abc", offers="1")
    prefiller.store(end=2)
    world.run(0.5)
    prefiller.close()
    assert Engine(world, "decoder").ask("abc", awaits="1").result.hit == 2


def test_engines_that_share_positions_but_not_shards_leave_no_room_hidden():
    world = World(pages=64, disks=0)
    one, two = Engine(world), Engine(world, "two", shards=2)
    for engine in (one, two):
        engine.serve("abc")
    one.ask("abc")
    recount(world.cache)


@pytest.mark.fault(13)
def test_one_shard_id_in_two_groups_is_harmless():
    world = World(pages=64)
    engine = Engine(world, groups=(FULL, WINDOW, Group(128, window=600)))
    engine.shard_id = lambda group=0, shard=0: bytes([min(group, 1)]) * 8
    engine.die()
    engine.connect()
    request = engine.ask("abcd")
    jobs = request.store()
    world.pool.enter = lambda *_, **__: None  # its two copies of one chunk are its own affair
    world.pool.write = lambda *_: None
    world.pool.read = lambda *_: None
    world.run()
    assert jobs[0].whole and engine.ask("abcd").result.hit == 4
    recount(world.cache)
