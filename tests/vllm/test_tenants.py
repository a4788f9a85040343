"""What callers and operators can ask for, through vLLM's own requests."""

import json

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvtier.engine.scheduler.stops import markers_in
from kvtier.protocol.keys import tenant_id
from tests.vllm.rig import prompt

SALT = "a-very-secret-salt"


@pytest.mark.parametrize(
    ("arguments", "stored"),
    [
        ({"params": {"kvtier": {"store": False}}}, 0),
        ({"params": {"lmcache.skip_save": True}}, 0),
        ({"params": {"max_offload_tokens": 0}}, 0),
        ({"params": {"max_offload_tokens": 600}}, 512),
        ({"xargs": {"kvtier_store": 0}}, 0),
    ],
)
@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_an_opt_out_stores_nothing_past_its_limit_and_still_hits(
    engine, server, kind, arguments, stored
):
    rig, tokens = engine(kind), prompt(1500)
    rig.ask(tokens, 100, **arguments)
    assert bool(server.files()) == bool(stored)
    assert rig.ask(tokens).cached == stored
    assert rig.ask(tokens, **arguments).cached == 1280


def test_an_opt_out_reaches_the_decoder(engine, server):
    prefiller, decoder, tokens = engine(role="kv_producer"), engine(role="kv_consumer"), prompt(700)
    answer = prefiller.ask(tokens, params={"do_remote_decode": True, "kvtier": {"store": False}})
    assert decoder.ask(tokens, 100, params=answer.params).sources == {"computed": 700}
    assert not server.status()["tiers"]["ram"]["chunks"] and not server.status()["handoffs"]


def test_the_caller_is_told_of_a_bad_hint(engine):
    answer = engine().ask(prompt(300), params={"kvtier": {"retain": {"ttl_s": 5}}})
    assert "lease_id" in answer.params["kvtier_errors"][0]


def hint(kind, form):
    if form == "params":
        return {"params": {"kvtier": {kind.partition(".")[2]: "session"}}}
    action = KvHintAction("a", kind, "1", {"lease_id": "session"})
    return {"kv_hints": KvHintsEnvelope("0.1", "m", [action])}


@pytest.mark.parametrize("form", ["params", "kv_hints"])
def test_a_turn_is_retained_with_its_output_warmed_and_released(engine, server, form):
    rig, tokens = engine(), prompt(700)
    answer = rig.ask(tokens, 100, cache_salt=SALT, **hint("cpu.retain", form))
    server.wait_until_idle()
    ours = server.status()["tenants"][tenant_id(SALT).hex()]
    assert ours["retained_bytes"] == ours["used_bytes"]["ram"] > 0
    server.clear("ram")
    rig.ask(prompt(5), cache_salt=SALT, **hint("kvtier.warm", form))
    server.wait_for(lambda status: status["tiers"]["ram"]["chunks"] == 3)
    answer = rig.ask(tokens + answer.tokens, cache_salt=SALT, **hint("cpu.release", form))
    assert answer.sources["ram"] == 768
    assert not server.status()["tenants"][tenant_id(SALT).hex()]["retained_bytes"]


@pytest.mark.fault(25)
def test_a_request_that_runs_through_an_erasure_and_a_restart_stores_no_more(engine, own_server):
    rig = engine(server=(server := own_server()))
    rig.ask(other := prompt(600), cache_salt="other")
    answer = rig.add(tokens := prompt(600), 500, cache_salt=SALT)
    rig.run_until(lambda: len(answer.tokens) > 10 and not rig.tracker.stores.pending)
    server.call(f"/clear?tenant={SALT}", "POST")
    shown = json.dumps(server.status()) + server.metrics().text + server.log.read_text()
    server.kill()
    server.start().wait().wait_for_engines()
    rig.drain()
    names = [path.name for path in server.files()]
    assert [name.rpartition(".")[2] for name in names] == [tenant_id("other").hex()] * 2
    assert SALT not in shown
    assert rig.ask(other, cache_salt="other").cached == 512
    assert [rig.ask(tokens, cache_salt=SALT).cached for _ in range(2)] == [0, 512]


def test_a_trace_says_how_each_turn_ended(engine, own_server, tmp_path):
    server = own_server("--record", str(trace := tmp_path / "trace"))
    rig, tokens = engine(server=server), prompt(300)
    first, second, *_ = rig.ask(tokens, 4).tokens
    for markers in (set(), {first}, {-1}):
        rig.side._stops._markers = markers
        rig.add(tokens, 4, sampling={"stop_token_ids": [second]})
        rig.drain()
    answer = rig.add(tokens, 2000)
    rig.run_until(lambda: answer.tokens)
    rig.abort(answer)
    rig.drain()
    server.wait_for(lambda _: trace.read_text().count("\n") == 5)
    stops = [json.loads(line).get("stop") for line in trace.read_text().splitlines()]
    assert stops == ["max_tokens", None, "tool_use", "end_turn", "abort"]


def test_the_markers_of_tool_calls_are_known():
    markers = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|call|>", "<|eom_id|>"]
    markers += ["<\uff5ctool\u2581calls\u2581begin\uff5c>", "<|tool_calls_section_begin|>"]
    others = ["tool_call", "_tool_calls", "<|im_end|>", "<tool_response>", "[call]", "<think>"]
    vocabulary = {text: number for number, text in enumerate(markers + others)}
    assert markers_in(vocabulary) == set(range(len(markers)))
