"""What an engine that publishes KV events is told of its chunks' places."""

import random

import pytest

from kvtier.core.requests import watches
from kvtier.core.tiers.ops import Write
from kvtier.protocol import EXPECTED, IN_RAM, IN_REMOTE, ON_DISK, Located, Watch
from tests.support.engines import CHUNK, FULL, WINDOW, Engine
from tests.support.world import World


def watched(engine, prompt, tenant=b""):
    engine.serve(prompt, tenant=tenant)
    engine.watch(prompt, tenant)
    return engine


@pytest.mark.parametrize("shape", [{}, {"shards": 2}, {"groups": (WINDOW, FULL)}])
def test_a_chunk_is_followed_through_every_tier(shape):
    world = World(remote=True)
    world.hangs = lambda op: isinstance(op, Write)
    engine = watched(Engine(world, **shape), "ab")
    assert engine.places_of("ab") == [IN_RAM] * 2
    world.hangs = lambda op: False
    places = IN_RAM | ON_DISK | IN_REMOTE
    for tier, place in (("ram", IN_RAM), ("disk", ON_DISK), ("remote", IN_REMOTE)):
        world.run()
        assert engine.places_of("ab") == [places] * 2
        world.clear(tier)
        places -= place
    world.run()
    assert engine.places_of("ab") == [0, 0]


def test_what_only_the_remote_has_is_gone_when_its_tenant_is_erased_or_trust_ends():
    world = World(disks=0, remote=True)
    engine = watched(watched(Engine(world), "ab", b"erased"), "ab", b"other")
    world.clear("ram")
    world.run()
    assert not list(world.index)
    world.erase(b"erased")
    world.run(500, tick=50)
    assert engine.places_of("ab", b"erased") == [0, 0]
    assert engine.places_of("ab", b"other") == [IN_REMOTE] * 2
    world.run(150, tick=50)
    assert engine.places_of("ab", b"other") == [0, 0]


def test_a_question_that_overtakes_a_store_does_not_lose_its_chunks():
    world = World(disks=0)
    engine = Engine(world)
    jobs = [request.store()[0] for request in [engine.ask("a"), engine.ask("b")]]
    for job in jobs:
        job.paused = True
    engine.tell(Watch(0, engine.prefix_hashes("a") + engine.prefix_hashes("b")))
    assert engine.places_of("a") == engine.places_of("b") == [EXPECTED]
    jobs[0].paused = False
    jobs[1].end()
    world.run()
    assert engine.places_of("a") + engine.places_of("b") == [IN_RAM, 0]


def test_a_chunk_that_was_expected_is_told_of_before_the_next_one():
    """A router drops a block whose parent it has not heard of."""
    world, news = World(disks=0), []
    engine = Engine(world)
    (job,) = engine.ask("ab").store()
    job.paused = True
    first, second = engine.prefix_hashes("ab")
    engine.tell(Watch(0, [first]))
    world.receivers[engine.peer] = news.append
    job.paused = False
    job.work()
    world.post(engine.peer, Watch(1, [second]))  # the server reads both in one turn
    world.run()
    told = [(each.prefix_hashes, each.places) for each in news if isinstance(each, Located)]
    assert told == [([first], bytes([IN_RAM])), ([second], bytes([IN_RAM]))]


def test_a_disk_that_stops_answering_has_nothing_until_it_is_back():
    world = World()
    engine = watched(watched(Engine(world), "ab"), "cdefghij")
    world.clear("ram")
    world.hangs = lambda op: True
    request = engine.ask("cdefghij")
    world.run(30, tick=1)
    assert engine.places_of("ab") == [EXPECTED] * 2
    request.close()
    world.hangs = lambda op: False
    world.run(60, tick=1)
    assert engine.places_of("ab") == [ON_DISK] * 2


def test_an_engine_is_told_that_its_oldest_chunks_are_gone_when_it_has_too_many(monkeypatch):
    monkeypatch.setattr(watches, "MAX_WATCHED_TOKENS", 4 * CHUNK)
    engine = Engine(World(disks=0))
    for prompt in ("ab", "cd", "ab", "ef"):
        watched(engine, prompt)
    assert [engine.places_of(each)[1] for each in ("ab", "cd", "ef")] == [IN_RAM, 0, IN_RAM]


def test_only_those_who_ask_are_told_and_the_index_is_left_alone_otherwise():
    world = World()
    asker, other = Engine(world, "asker"), Engine(world, "other")
    other.serve("ab")
    assert world.index.observer is None
    asker.watch("ab")
    world.clear("ram")
    world.run()
    assert asker.places_of("ab") == [ON_DISK] * 2 and not other.places
    asker.die()
    world.run()
    assert world.index.observer is None


@pytest.mark.parametrize("seed", range(3))
def test_the_news_adds_up_to_what_the_tiers_hold(seed):
    chance, world = random.Random(seed), World(pages=12, files=24)
    engines = [Engine(world, name, shards=2) for name in "ab"]
    for _ in range(60):
        watched(chance.choice(engines), "".join(chance.choices("xyz", k=chance.randint(1, 4))))
        if chance.random() < 0.1:
            world.clear(chance.choice(["ram", "disk"]))
        world.run(0.1)
        for engine in engines:
            for prefix_hash, places in engine.places.items():
                entry = world.index.get(prefix_hash)
                held = entry and IN_RAM * (entry.ram == 0b11) | ON_DISK * (entry.disk == 0b11)
                assert not places or places & ~EXPECTED == held
