"""What a large node costs, counted in lines of the core that run. No clock is involved."""

import os
import sys

import pytest
from msgspec.structs import replace

from kvtier import protocol
from kvtier.core.index.pages import PAGE_BYTES
from kvtier.core.tiers.ops import ChunkRef, Read
from tests.support.engines import Engine, Request, on_disk
from tests.support.world import Content, World

CORE = os.path.join("kvtier", "core")


class Work:
    """Counts within a `with` block: in all, and in the longest call to the cache."""

    def __init__(self):
        self.total = self.longest = 0

    def __enter__(self):
        self._earlier, self._outermost = sys.gettrace(), None
        sys.settrace(self._call)
        return self

    def __exit__(self, *_):
        sys.settrace(self._earlier)

    def _call(self, frame, event, argument):
        if CORE not in frame.f_code.co_filename:
            return None
        if self._outermost is None:
            self._outermost, self._began = frame, self.total
        return self._line

    def _line(self, frame, event, argument):
        self.total += 1
        if event == "return" and frame is self._outermost:
            self._outermost, self.longest = None, max(self.longest, self.total - self._began)
        return self._line


def prompt(number, length=8):
    return chr(0x100 + number) * length


def with_files(prompts, shards=2, disks=1, **config):
    """A world that has not yet recovered these prompts, which are named as by the first release."""
    world = World(disks=disks, files=10**6, **config)
    engine = Engine(world, shards=shards)
    for number in range(prompts):
        parent = b""
        for keys in zip(*(engine.keys(prompt(number), 0, s) for s in range(shards)), strict=True):
            for key in keys:
                world.disks[key[1] % disks][ChunkRef(key, parent, PAGE_BYTES)] = Content(key, 0)
                parent = key
    world.restart()
    engine.connect()
    return world, engine


@pytest.mark.fault(18)
def test_a_victim_costs_the_same_however_much_is_held_and_takes_only_the_last_in_the_queue():
    def cost(waiters):
        world = World(pages=waiters * 16, disks=0)
        engine = Engine(world, shards=2)
        for number in range(waiters):
            engine.serve(prompt(number))
        requests = [engine.ask(prompt(number)) for number in range(waiters)]
        with Work() as work:
            assert all(job.whole for job in engine.serve("x" * 4).stores)
        world.run(0.1)
        assert [request.result.hit for request in requests] == [8] * (waiters - 1) + [4]
        return work.total

    assert cost(100) < 1.2 * cost(10)


@pytest.mark.fault(18)
def test_many_hand_offs_of_one_prompt_cost_each_the_same_and_leave_other_engines_theirs(
    monkeypatch,
):
    def cost(samples):
        monkeypatch.setattr("kvtier.core.requests.handoffs.MAX_OPEN", samples)
        world = World(pages=64, disks=0)
        engine, other = Engine(world), Engine(world, "other")
        with Work() as work:
            for request in [Request(engine, "abcd", offers=str(n)) for n in range(samples)]:
                request.close()
            world.run()
            other.serve("efgh", offers="other")
            assert other.serve("efgh", awaits="other").loaded == 4
            world.run(31, tick=31)
        assert not world.cache.tickets.handoffs.leases
        return work

    few, many = cost(40), cost(400)
    assert many.total < 11 * few.total and many.longest < 1.5 * few.longest


@pytest.mark.fault(18)
@pytest.mark.parametrize("what", ["recovery", "clear", "lost disk", "smaller quota"])
def test_long_work_goes_in_slices_and_grows_with_the_chunks(what):
    def cost(prompts):
        world, engine = with_files(prompts, disks=2)
        if what == "smaller quota":
            world.config = replace(world.config, disk_bytes=1)
            world.restart()
        elif what != "recovery":
            world.run()
        with Work() as work:
            if what == "clear":
                world.clear()
            elif what == "lost disk":
                world.unplugged.add(0)
                engine.ask(prompt(0)).close()
            world.run(0.1)
        left = {"recovery": 16 * prompts, "lost disk": len(world.disks[1])}.get(what, 0)
        assert world.index.disk.chunks == left
        return work

    few, many = cost(30), cost(300)
    assert many.total < 11 * few.total and many.longest < 2 * few.longest


def test_a_request_during_recovery_is_answered_at_once_and_its_hit_grows():
    world, engine = with_files(20)
    world.hangs = lambda op: getattr(op, "cursor", 0) > 1
    request = engine.ask(prompt(0))
    assert world.cache.storage.disks.recovering and request.result.hit < 8
    assert engine.serve("stored meanwhile"[:4]).stores[0].whole
    world.hangs = lambda op: False
    world.run(0.1)
    assert request.finish().loaded == 8
    world.clear("ram")
    assert engine.serve("stor").loaded == 4


@pytest.mark.fault(18)
def test_a_lost_file_touches_only_its_own_waiters():
    def cost(waiters):
        world, engine = with_files(waiters, pages=64)
        world.run()
        world.hangs = lambda op: isinstance(op, Read)
        requests = [engine.ask(prompt(number)) for number in range(waiters)]
        world.run(0.1)
        read = world.ops[2]
        del world.disks[0][read.ref._replace(offset=0)]
        with Work() as work:
            world.complete(read)
            world.run(0.05)
        assert [request.result.hit for request in requests] == [1] + [8] * (waiters - 1)
        return work.total

    assert cost(200) < 1.2 * cost(20)


@pytest.mark.fault(18)
def test_waiters_cost_each_the_same_from_arrival_to_their_loads():
    def cost(waiters):
        world, engine = with_files(waiters, pages=64)
        world.run()
        with Work() as work:
            requests = [Request(engine, prompt(number)) for number in range(waiters)]
            world.run()
            for request in requests:
                request.load()
            world.run()
        assert all(request.loaded == 8 for request in requests)
        return work

    few, many = cost(12), cost(120)
    assert many.total < 12 * few.total
    assert many.longest < 30_000  # a full slice of each kind of work


@pytest.mark.fault(18)
def test_eight_shards_store_a_long_prompt_in_linear_work():
    def cost(length):
        world = World(pages=8 * length, disks=0)
        request = Engine(world, shards=8).ask("a" * length)
        with Work() as work:
            jobs = request.store()
            world.run()
        assert all(job.whole for job in jobs)
        return work.total

    assert cost(200) < 11 * cost(20)


@pytest.mark.fault(18)
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_lookup_costs_the_same_at_any_number_of_shards(tier):
    def cost(shards):
        world = World(pages=100 * shards, files=10**4)
        engine = Engine(world, shards=shards)
        engine.serve("a" * 40)
        if tier == "disk":
            on_disk(engine)
        world.hangs = lambda op: True
        with Work() as work:
            request = engine.ask("a" * 40)
            request.close()
            world.run()
        assert request.result.hit == 40
        return work.total

    assert cost(8) < 1.1 * cost(1)


@pytest.mark.fault(18)
def test_a_shared_prefix_is_charged_once_and_waited_for_once():
    world = World(pages=20)
    engines = [Engine(world), Engine(world, "second")]
    on_disk(engines[0], "a" * 6, "b" * 6)
    world.hangs = lambda op: True
    sharers = [engines[number % 2].ask("a" * 6) for number in range(7)]
    eighth = engines[0].ask("b" * 6)
    assert len({request.result.wait for request in sharers}) == 1
    assert eighth.result.wait == pytest.approx(2 * sharers[0].result.wait)
    world.hangs = lambda op: False
    world.run(0.1)
    assert eighth.result.ready == 6


def test_an_engine_that_dies_with_many_requests_is_cleaned_up_in_slices():
    def longest(requests):
        world = World(pages=64)
        engine = on_disk(Engine(world), "abcd")
        for _ in range(requests):
            request = engine.ask("abcd")
            request.load()[0].paused = True
        world.run()
        with Work() as work:
            for peer in (engine.peer, *engine.lanes.values()):
                world.pool.users.clear()
                world.cache.disconnect(peer, world.now)
            world.step_cache()
        assert not (world.cache.tickets.count or world.cache.storage.holds.pins)
        return work.longest

    assert longest(400) < 2 * longest(40)


def test_compaction_moves_a_bounded_number_of_bytes_at_a_time(monkeypatch):
    monkeypatch.setattr("kvtier.core.tiers.allocator._MOVED_PER_CALL_BYTES", 2 * PAGE_BYTES)
    world = World(pages=32, disks=0, policy="lru")
    small, large = Engine(world), Engine(world, "large", "large model", pages=16)
    for number in [*range(32), *range(0, 32, 2)]:
        small.serve(prompt(number, 1), seconds=0.05)
    moves, move = [], world.move
    world.move = lambda *where: (moves.append(where), move(*where))
    (job,) = large.ask("x").store()
    while world.mail:
        world.deliver(next(iter(world.mail)))
    while not job.granted:
        before = len(moves)
        world.cache.advance(world.now)
        assert len(moves) - before <= 2
    assert len(moves) > 4


def test_a_transfer_of_the_wrong_size_gets_no_slot():
    world = World()
    engine, heard = Engine(world), []
    world.run()
    lane = engine.lanes[0, protocol.Store]
    world.receivers[lane] = heard.append
    world.post(lane, protocol.Store(1, 0, [protocol.ChunkKey(0, bytes(16), blocks=3)]))
    world.run()
    assert heard == [protocol.Fail(1)]
