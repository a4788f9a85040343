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


def listen(engine):
    """The engine's news from now on, in order."""
    news, receive = [], engine.world.receivers[engine.peer]

    def record(message):
        if isinstance(message, Located):
            news.extend(zip(message.prefix_hashes, message.places, strict=True))
        receive(message)

    engine.world.receivers[engine.peer] = record
    return news


@pytest.mark.parametrize("per_slice", [1, 256])
def test_chunks_that_were_expected_are_told_of_before_the_next_one(monkeypatch, per_slice):
    """A router drops a block whose parent it has not heard of."""
    monkeypatch.setattr(watches, "_POSITIONS_PER_SLICE", per_slice)
    world = World(pages=64, disks=0)  # large enough to grant the store all its slots at once
    engine = Engine(world)
    (job,) = engine.ask("abcde").store()
    job.paused = True
    chain = engine.prefix_hashes("abcde")
    engine.tell(Watch(0, chain[:-1]))
    news = listen(engine)
    job.paused = False
    job.work()
    world.post(engine.peer, Watch(1, chain[-1:]))  # the server reads both in one turn
    world.run()
    assert news == [(each, IN_RAM) for each in chain]


@pytest.mark.parametrize("per_slice", [1, 256])
def test_a_disk_that_is_back_has_its_chunks_told_of_parents_first(monkeypatch, per_slice):
    monkeypatch.setattr(watches, "_POSITIONS_PER_SLICE", per_slice)
    world = World()
    engine = watched(watched(Engine(world), "abcd"), "efghijkl")
    engine.watch("ab")  # now the latest that it has asked about
    world.clear("ram")
    world.hangs = lambda op: True
    request = engine.ask("efghijkl")
    world.run(30, tick=1)
    request.close()
    news, chain = listen(engine), engine.prefix_hashes("abcd")
    world.hangs = lambda op: False
    world.run(60, tick=1)
    assert [each for each in news if each[0] in chain] == [(each, ON_DISK) for each in chain]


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
