"""Groups that vLLM makes anew after a hit: ring buffers, and windows that it replays."""

import pytest

from tests.vllm.rig import prompt

PREFILL = {"do_remote_decode": True}
# With the tokens that vLLM computes again at the end of a hit.
ENGINES = {
    "ring": ({}, 0),
    "recurrent ring": ({"block_size": 256}, 0),
    "replayed": ({}, 128),
}


@pytest.fixture(params=ENGINES)
def start(engine, request):
    arguments, replayed = ENGINES[request.param]

    def start(**more):
        return engine(request.param, layout="BLHNC", blocks=512, **arguments, **more)

    start.replayed, start.block = replayed, arguments.get("block_size", 64)
    return start


def test_a_prefix_comes_back_without_them(start, server):
    rig, tokens, hit = start(), prompt(1100), 1024 - start.replayed
    cold = rig.ask(tokens, 5)
    for tier in ("ram", "disk"):
        warm = rig.ask(tokens, 5)
        assert warm.sources == {tier: hit, "computed": 1100 - hit}
        assert warm.tokens == cold.tokens
        server.wait_until_idle()
        server.clear("ram")


def test_a_whole_prompt_hits_only_up_to_a_block(start):
    rig, tokens, hit = start(), prompt(1024), 768 - start.replayed
    rig.ask(tokens)
    assert rig.ask(tokens).sources == {"ram": hit, "computed": 1024 - hit}


@pytest.mark.parametrize("length", [30, 1024, 1025, 1111])
def test_a_hand_off_ends_on_a_block(start, length):
    prefiller, decoder = start(role="kv_producer"), start(role="kv_consumer")
    tokens = prompt(length)
    answer = decoder.ask(tokens, 3, params=prefiller.ask(tokens, params=PREFILL).params)
    handed = max(0, (length - 1) // start.block * start.block - start.replayed)
    assert answer.sources == {"computed": length - handed} | ({"handoff": handed} if handed else {})


def test_they_take_no_room(engine, server):
    engine("replayed", layout="BLHNC", blocks=512).ask(prompt(1100))
    assert len(server.files()) == 4


def test_a_hit_within_the_replayed_window_is_computed(engine, own_server):
    rig = engine("replayed", layout="BLHNC", blocks=512, server=own_server("--chunk-size", "64"))
    tokens = prompt(140)
    assert [rig.ask(tokens).sources for _ in range(2)] == [{"computed": 140}] * 2
