import pytest

from kvtier.core.requests.handoffs import LEASE_SECONDS
from tests.support.engines import FULL, RECURRENT, WINDOW, Engine
from tests.support.world import World

PROMPT = "abcde"


def engines(pages=16, **shape):
    world = World(pages=pages, disks=0, policy="lru")
    return world, Engine(world, "prefiller", **shape), Engine(world, "decoder", **shape)


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW), (FULL, RECURRENT)])
def test_the_decoder_gets_the_whole_prompt_with_its_tail(groups):
    world, prefiller, decoder = engines(32, groups=groups, shards=2)
    prefiller.serve(PROMPT, offers="1")
    assert decoder.serve(PROMPT, awaits="1").loaded == 5
    world.check_nothing_leaked()


def test_whole_chunks_stay_as_cache_and_the_tail_goes():
    world, prefiller, decoder = engines()
    prefiller.serve(PROMPT, offers="1")
    decoder.serve(PROMPT, awaits="1")
    assert world.cache.storage.index.ram.chunks == 4
    assert prefiller.serve(PROMPT + "f").loaded == 4


def test_two_hand_offs_of_one_prompt_both_keep_their_tail():
    _, prefiller, decoder = engines()
    prefiller.serve(PROMPT, offers="1")
    prefiller.serve(PROMPT, offers="2")
    assert [decoder.serve(PROMPT, awaits=name).loaded for name in "12"] == [5, 5]


def test_a_decoder_that_comes_early_is_answered_when_the_last_chunk_lands():
    world, prefiller, decoder = engines()
    producer = prefiller.ask(PROMPT, offers="1")
    consumer = decoder.ask(PROMPT, awaits="1")
    assert consumer.result is None
    producer.store()
    world.run()
    assert consumer.result.hit == 5


@pytest.mark.parametrize(("seconds", "hit"), [(LEASE_SECONDS - 1, 5), (LEASE_SECONDS + 1, 0)])
def test_the_claim_outlasts_newer_traffic_until_it_expires(seconds, hit):
    world, prefiller, decoder = engines()
    prefiller.serve(PROMPT, offers="1")
    world.run(seconds, tick=1)
    for letter in "stuvwxyz":
        prefiller.serve(letter * 4, seconds=0.05)
    assert decoder.serve(PROMPT, awaits="1").loaded == hit
    world.check_nothing_leaked()


@pytest.mark.fault(5)
def test_the_decoder_gets_what_a_dead_prefiller_left_at_once():
    world, prefiller, decoder = engines()
    producer = prefiller.ask(PROMPT, offers="1")
    producer.store(end=2)
    consumer = decoder.ask(PROMPT, awaits="1")
    prefiller.die()
    world.run()
    assert consumer.finish().loaded == 2
    world.check_nothing_leaked()


def test_a_frozen_prefiller_holds_the_decoder_only_until_the_deadline():
    world, prefiller, decoder = engines()
    prefiller.ask(PROMPT, offers="1")
    consumer = decoder.ask(PROMPT, awaits="1")
    world.run(world.config.timeout + 0.1)
    assert consumer.finish().loaded == 0
    assert world.cache.stats.traces[-1].missed == {"too late": consumer.tokens}


def test_a_hand_off_larger_than_the_pool_gives_its_start():
    world, prefiller, decoder = engines(pages=3)
    prefiller.serve(PROMPT, offers="1")
    assert decoder.serve(PROMPT, awaits="1").loaded == 3
    world.check_nothing_leaked()


def test_prefillers_that_share_a_remote_prefix_both_load_it():
    world = World(pages=32, disks=0, remote=True)
    prefiller = Engine(world)
    prefiller.serve(PROMPT)
    world.clear("ram")
    requests = [prefiller.ask(PROMPT + end, offers=end) for end in "fg"]
    for request in requests:
        request.finish()
    assert [request.loaded for request in requests] == [5, 5]
