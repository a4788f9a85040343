"""Hits of every kind of model and topology. The rig checks each byte that a step reads."""

import pytest

from kvtier.errors import UserError
from kvtier.tools.harness.processes import wait_until
from tests.vllm.fake_model import WINDOW
from tests.vllm.rig import prompt

CHUNKED = {"kind": "chunked", "disable_hybrid_kv_cache_manager": False}
CONTEXT_PARALLEL = {"tensor_parallel_size": 4, "decode_context_parallel_size": 2}
CONTEXT_PARALLEL |= {"hf_overrides": {"num_key_value_heads": 2}}
ENGINES = {
    "plain": {},
    "without async scheduling": {"async_scheduling": False},
    "without a device cache": {"enable_prefix_caching": False},
    "block size 16": {"block_size": 16, "blocks": 1024},
    "fp8": {"kv_cache_dtype": "fp8"},
    "tensor and pipeline parallel": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "mla": {"kind": "mla", "tensor_parallel_size": 4},
    "sliding window only": {"kind": "sliding"},
    "sliding-window hybrid": {"kind": "hybrid"},
    "hybrid in stages": {"kind": "hybrid", "pipeline_parallel_size": 4},
    "recurrent hybrid": {"kind": "recurrent", "block_size": 256},
    "chunked local attention": CHUNKED,
    "a dflash window": {"kind": "dflash"},
    "finer hashes than blocks": {"kind": "recurrent", "block_size": 256, "prefix_match_unit": 16},
    "context parallel mla": {"kind": "mla"} | CONTEXT_PARALLEL,
    "context parallel recurrent": {"kind": "recurrent", "block_size": 128} | CONTEXT_PARALLEL,
    **{layout: {"kind": "hybrid", "layout": layout} for layout in ("LBHNC", "BLHNC", "BLNHC")},
}


@pytest.mark.parametrize("name", ENGINES)
def test_a_prefix_comes_back_from_ram_and_from_disk(engine, server, name):
    rig, tokens = engine(**ENGINES[name]), prompt(1100)
    cold = rig.ask(tokens, 5)
    assert cold.sources == {"computed": 1100}
    assert rig.ask(tokens, 5).sources == {"ram": 1024, "computed": 76}
    server.wait_until_idle()
    server.clear("ram")
    from_disk = rig.ask(tokens, 5)
    assert from_disk.sources == {"disk": 1024, "computed": 76}
    assert (from_disk.tokens, from_disk.cached) == (cold.tokens, 1024)


def test_models_whose_layers_differ_only_in_their_windows_both_hit_on_disk(engine, own_server):
    """From vLLM 0.35 a spec does not name its window, so their shards have the same ids."""
    server = own_server()
    rigs = [
        engine(server=server, **ENGINES[n]) for n in ("chunked local attention", "a dflash window")
    ]
    prompts = [prompt(1100) for _ in rigs]
    for rig, tokens in zip(rigs, prompts, strict=True):
        rig.ask(tokens)
    for _ in range(2):  # a load must leave the files where they are found
        server.wait_until_idle()
        server.clear("ram")
        for rig, tokens in zip(rigs, prompts, strict=True):
            assert rig.ask(tokens).sources == {"disk": 1024, "computed": 76}


@pytest.mark.parametrize("name", ENGINES)
def test_a_decoder_computes_one_token_of_a_handed_off_prompt(engine, name):
    prefiller = engine(role="kv_producer", **ENGINES[name])
    decoder = engine(role="kv_consumer", **ENGINES[name])
    for tokens in map(prompt, (2, 1024, 1025, 1100)):
        for cold in (True, False):  # a prefiller must also hand over what its device had
            params = prefiller.ask(tokens, params={"do_remote_decode": True}, cold=cold).params
            answer = decoder.ask(tokens, 3, params=params)
            assert answer.sources == {"handoff": len(tokens) - 1, "computed": 1}


@pytest.mark.parametrize("kind", ["full", "hybrid"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_generated_tokens_are_stored_up_to_the_last_with_kv(engine, kind, async_scheduling):
    rig, tokens = engine(kind, async_scheduling=async_scheduling), prompt(500)
    tokens += rig.ask(tokens, 13).tokens
    assert rig.ask([*tokens, 1]).sources == {"ram": 512, "computed": 2}
    tokens = prompt(500)
    tokens += rig.ask(tokens, 12).tokens
    assert rig.ask([*tokens, 1]).sources == {"ram": 256, "computed": 257}


@pytest.mark.parametrize(("kind", "hit"), [("full", 1023), ("hybrid", 768)])
def test_a_prompt_that_is_cached_whole_still_computes_its_last_token(engine, kind, hit):
    rig, tokens = engine(kind), prompt(1024)
    first = rig.ask(tokens, 2)
    second = rig.ask(tokens, 2)
    assert second.sources == {"ram": hit, "computed": 1024 - hit}
    assert second.tokens == first.tokens


def test_what_the_device_holds_is_not_read(engine, server):
    rig, tokens = engine(), prompt(1100)
    rig.ask(tokens)
    size = server.status()["engines"][0]["chunk_bytes"]
    rig.ask(tokens[:600])
    server.clear("ram")
    before = server.metrics().total("kvtier_tier_read_bytes_total")
    assert rig.ask(tokens, cold=False).sources == {"device": 576, "disk": 448, "computed": 76}
    assert server.metrics().total("kvtier_tier_read_bytes_total") - before == 2 * size


def test_only_the_window_is_read(engine, server):
    rig, tokens = engine("sliding"), prompt(2100)
    rig.ask(tokens)
    size = server.status()["engines"][0]["chunk_bytes"]
    server.clear("ram")
    before = server.metrics().total("kvtier_tier_read_bytes_total")
    assert rig.ask(tokens).sources == {"disk": 2048, "computed": 52}
    read = server.metrics().total("kvtier_tier_read_bytes_total") - before
    assert read == -(-WINDOW // 256) * size


def test_a_device_hit_refills_a_cache_that_lost_it(engine, server):
    rig, tokens = engine(), prompt(1100)
    rig.ask(tokens)
    server.clear()
    session, open_ticket = rig.tracker.session, rig.tracker.session.open_ticket

    def open_and_wait(state):  # a device hit waits for no answer, and the fake model takes no time
        open_ticket(state)
        wait_until(lambda: session.poll() or state.ticket.result, "the answer")

    session.open_ticket = open_and_wait
    assert rig.ask(tokens, 50, cold=False).sources == {"device": 1088, "computed": 12}
    assert rig.ask(tokens).sources == {"ram": 1024, "computed": 76}


@pytest.mark.parametrize(("kind", "copies"), [("mla", 1), ("full", 4)])
def test_replicated_kv_is_stored_once(engine, server, kind, copies):
    engine(kind, tensor_parallel_size=4).ask(prompt(1100))
    assert len(server.files()) == 4 * copies


@pytest.mark.fault(3)
def test_a_recurrent_hit_ends_where_its_state_was_saved(engine):
    rig, tokens = engine("recurrent", block_size=256, max_num_batched_tokens=2048), prompt(1400)
    rig.ask(tokens[:600])  # state at 512
    rig.ask(tokens)  # state at 1024 and 1280, and attention KV all the way
    assert rig.ask(tokens[:1000]).sources == {"ram": 512, "computed": 488}


@pytest.mark.fault(3)
def test_layouts_of_equal_size_never_mix(engine):
    tokens = prompt(600)
    engine(layout="LBNHC").ask(tokens)
    assert engine(layout="LBHNC").ask(tokens).sources == {"computed": 600}


@pytest.mark.fault(3)
def test_a_layout_that_cannot_be_copied_is_refused_at_start(engine):
    with pytest.raises(UserError, match="VLLM_KV_CACHE_LAYOUT"):
        engine(layout="LHBNC")


@pytest.mark.fault(10)
def test_all_ranks_stop_at_a_chunk_that_one_has_lost(engine, server):
    rig, tokens = engine(tensor_parallel_size=4), prompt(1100)
    rig.ask(tokens[:513])
    first_two = server.files()
    rig.ask(tokens[:769])
    third = sorted(set(server.files()) - set(first_two))
    rig.ask(tokens)
    server.clear("ram")
    third[1].unlink()
    assert rig.ask(tokens).sources == {"disk": 512, "computed": 588}


@pytest.mark.fault(10)
def test_another_tensor_parallel_size_is_a_clean_miss(engine):
    tokens = prompt(600)
    engine(tensor_parallel_size=2).ask(tokens)
    assert engine(tensor_parallel_size=4).ask(tokens).sources == {"computed": 600}


def test_different_models_share_a_server(engine):
    rigs = [engine("full"), engine("mla"), engine("hybrid")]
    tokens = prompt(600)
    assert [rig.ask(tokens).cached for rig in rigs * 2] == [0, 0, 0, 512, 512, 512]


def test_a_draft_layer_is_restored_only_before_the_same_next_token(engine, model):
    speculation = {"method": "eagle", "model": str(model), "num_speculative_tokens": 2}
    rig = engine("draft", speculative_config=speculation, async_scheduling=False)
    tokens = prompt(500)
    tokens += rig.ask(tokens, 300).tokens
    assert rig.ask(tokens).sources == {"ram": 768, "computed": 32}
    tokens[768] ^= 1
    assert rig.ask(tokens).sources == {"ram": 512, "computed": 288}
    params = rig.ask(tokens, params={"do_remote_decode": True}).params
    assert rig.ask(tokens, 9, params=params).sources == {"handoff": 799, "computed": 1}
