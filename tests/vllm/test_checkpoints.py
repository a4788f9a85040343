"""Windows and recurrent state are kept only where a hit can be wanted."""

import threading

import pytest

from tests.support.stores import Valkey
from tests.vllm.rig import prompt
from tests.vllm.test_faults import explained

pytestmark = pytest.mark.usefixtures("no_hurry")

KINDS = {
    "hybrid": {"kind": "hybrid"},
    "windows only": {"kind": "sliding"},
    "dflash": {"kind": "dflash"},
    "chunked": {"kind": "chunked", "disable_hybrid_kv_cache_manager": False},
    "recurrent": {"kind": "recurrent", "block_size": 256},
    "finer hashes": {"kind": "recurrent", "block_size": 256, "prefix_match_unit": 16},
}
LONG = {"max_model_len": 24_000, "hf_overrides": {"max_position_embeddings": 32_768}}
LONG |= {"max_num_batched_tokens": 4096, "block_size": 256, "blocks": 512}
FULL_BYTES = 32  # of a token in a fake layer


@pytest.fixture(params=KINDS)
def rig(engine, request):
    return engine(max_num_batched_tokens=2048, **KINDS[request.param])


def chunks_in(server):
    server.wait_until_idle()
    tiers = server.status()["tiers"]
    return tiers["ram"]["chunks"], tiers["disk"]["chunks"]


def test_a_hit_can_end_at_a_prompt_at_its_output_and_a_little_before_either(rig, server):
    tokens = prompt(2060)
    output = rig.ask(tokens, 1030).tokens
    server.wait_until_idle()
    server.clear("ram")
    for kept, hit in ((3090, 3072), (3070, 2816), (2060, 2048), (1810, 1792)):
        assert rig.ask([*tokens, *output][:kept] + prompt(5)).cached == hit


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_state_that_a_decode_passes_is_kept(engine, async_scheduling):
    rig = engine("recurrent", block_size=256, async_scheduling=async_scheduling)
    tokens = prompt(400)
    tokens += rig.ask(tokens, 500).tokens
    assert rig.ask(tokens).cached == 768


@pytest.mark.parametrize("length", [700, 897, 1000, 2200])
def test_steps_that_vllm_aligns_to_half_a_block_still_leave_the_right_state(engine, length):
    """On a CPU its scheduler keeps the default size, whatever the groups' blocks have grown to."""
    rig = engine("recurrent", block_size=256, max_num_batched_tokens=384)
    rig.scheduler.cache_config.block_size = 128
    answer = rig.add(tokens := prompt(length))
    request, ends = rig.scheduler.requests[answer.id], set()
    rig.run_until(lambda: ends.add(request.num_computed_tokens) or answer.tokens)
    assert {end + 128 for end in ends if end % 256 == 128 and end + 128 < length} <= ends
    assert rig.ask(tokens + prompt(5)).cached == length // 256 * 256


def test_a_system_prompt_hits_once_it_has_been_seen_to_be_shared(rig, server):
    system = prompt(1300)
    answers = [rig.ask(system + prompt(1000)) for _ in range(3)]
    # A tile of chunked attention begins at 1,024, so a hit there needs no window.
    assert answers[1].cached <= (1024 if rig.kind == "chunked" else 0)
    assert answers[2].cached == 1280
    missed = {"no checkpoint": 1280 - answers[1].cached, "never stored": 1020}
    assert explained(server, answers[1])["missed"] == missed


def test_requests_that_arrive_together_show_where_they_part(rig):
    system = prompt(1300)
    for _ in range(3):
        rig.add(system + prompt(1000))
    assert rig.ask(system + prompt(1000)).cached == 1280


def test_a_device_hit_stores_the_windows_that_the_server_has_lost(engine, server):
    rig, tokens = engine("sliding", block_size=256), prompt(1100)
    rig.ask(tokens)
    server.clear()
    assert rig.ask(tokens + prompt(300), cold=False).sources["device"] == 1024
    assert rig.ask(tokens).cached == 1024


@pytest.mark.parametrize(
    ("kind", "windows"), [("hybrid", 3 + 2), ("recurrent", 2 + 1)], ids=["windows", "state"]
)
def test_no_tier_gets_what_lies_between(engine, own_server, tmp_path, kind, windows):
    with Valkey(tmp_path / "valkey") as remote:
        server = own_server("--remote", remote.url)
        rig = engine(kind, block_size=256, server=server)
        rig.ask(tokens := prompt(2100), 1600)
        stored = 14 + windows  # at the prompt's end with its margin, and at the output's
        assert chunks_in(server) == (stored, stored)
        server.wait_for(lambda status: not status["tiers"]["remote"]["pending_writes"])
        assert len(remote.names()) == stored
        elsewhere = engine(kind, block_size=256, server=own_server("--remote", remote.url))
        assert elsewhere.ask(tokens).sources == {"remote": 2048, "computed": 52}


def test_an_output_that_goes_on_keeps_the_end_of_one_that_has_stopped(engine, server):
    rig, tokens = engine("hybrid"), prompt(300)
    short, _ = rig.add(tokens, 300), rig.add(tokens, 1500)
    rig.drain()
    assert rig.ask(tokens + short.tokens).cached == 512


def test_a_window_that_lands_after_the_output_has_left_it_is_not_kept(engine, server):
    rig, go = engine(lambda _: ["gpt-oss window", "full"]), threading.Event()
    rig.workers[0].gpu.fault = lambda batch: go.wait(4) and None
    answer = rig.add(prompt(10), 800)
    rig.run_until(lambda: answer.finish_reason is not None)
    go.set()
    rig.drain()
    assert len(server.files()) == 3 + 1  # full attention, and the last window


def test_an_aborted_output_keeps_its_end(engine):
    rig, tokens = engine("hybrid"), prompt(300)
    answer = rig.add(tokens, 2000)
    rig.run_until(lambda: len(answer.tokens) > 1000)
    rig.abort(answer)
    assert rig.ask(tokens + answer.tokens).cached == 1280


@pytest.mark.parametrize(("kind", "full_layers"), [("gemma 3", 10), ("gpt-oss", 18)])
def test_a_long_conversation_takes_little_more_than_its_full_attention(
    engine, own_server, kind, full_layers
):
    server = own_server("--ram", "100MB")
    rig, tokens = engine(kind, server=server, **LONG), prompt(19_950)
    tokens += rig.ask(tokens, 50).tokens
    ram, disk = chunks_in(server)
    assert ram == disk
    assert server.status()["tiers"]["ram"]["used_bytes"] <= 1.5 * 20_000 * full_layers * FULL_BYTES
    assert rig.ask(tokens + prompt(100)).cached >= 20_000 - 256


def test_windows_that_conversations_have_passed_make_room_first(engine, own_server):
    """Kept at every turn, they would take as much again as full attention does."""
    chunk_bytes = 256 * 2 * FULL_BYTES
    quota = 3 * 21 * (chunk_bytes + 4096)  # 14 chunks of full attention each, and half as much
    server = own_server("--ram", f"{3 * 21 * chunk_bytes}B", "--disk-size", f"{quota}B")
    rig, histories = engine("hybrid", server=server), [[], [], []]
    for _ in range(7):
        for history in histories:
            hit = len(history) // 256 * 256
            history += prompt(520)
            assert rig.ask(history).cached == hit
            server.wait_until_idle()
    server.clear("ram")
    assert [rig.ask(history).cached for history in histories] == [3584] * 3
