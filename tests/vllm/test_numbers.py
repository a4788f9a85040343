"""What an operator is told has to be so."""

import json

import pytest

from tests.vllm.rig import prompt


def trace_of(server, answer):
    server.wait_until_idle()
    (trace,) = json.loads(server.call(f"/requests/{answer.id}"))["engines"]
    return trace


def test_a_device_hit_that_is_stored_evicted_and_loaded_counts_as_ram(engine, server):
    rig, tokens = engine(max_num_seqs=1, blocks=40, max_model_len=2470), prompt(1100)
    rig.ask(tokens)
    server.wait_until_idle()
    server.clear()
    before = dict(rig.counted)
    for each in (tokens, prompt(2400), tokens):  # the first stores it, and the second evicts it
        last = rig.add(each, 50)
    rig.drain()
    assert rig.counted["remote"] == before["remote"]
    assert trace_of(server, last)["tokens"] == {"ram": 1024, "computed": 76}


@pytest.mark.parametrize("by", ["kvtier", "another connector"])
def test_a_hand_off_is_no_hit_in_the_sizing_table_or_a_trace(engine, own_server, tmp_path, by):
    server = own_server("--ram", "8MB", "--record", str(trace := tmp_path / "trace"))
    prefiller, decoder = (
        engine(server=server, role=role) for role in ("kv_producer", "kv_consumer")
    )
    tokens = prompt(1025)
    for each in (tokens, prompt(1025), prompt(1025), tokens):
        params = prefiller.ask(each, params={"do_remote_decode": True}).params
        decoder.ask(each, params=params if by == "kvtier" else {"do_remote_prefill": True})
    server.wait_until_idle()
    status = server.status()
    reuse = status["accounts"][prefiller.name]["tokens"]["ram"] / (4 * 1025)
    assert status["sizing"]["ram"]["1x"] == pytest.approx(reuse, abs=0.07) and reuse > 0.15
    server.stop()
    assert trace.read_text().count("\n") == 4
    server.start().wait()


def test_each_kind_of_miss_has_its_own_reason(engine, server):
    rig, tokens = engine(), prompt(1100)

    def missed(*args, **arguments):
        return trace_of(server, rig.ask(*args, **arguments))["missed"]

    assert missed(tokens) == {"never stored": 1100}
    assert missed(tokens) == {"partial chunk": 76}
    assert missed(tokens + prompt(300)) == {"never stored": 376}
    assert missed(tokens, sampling={"prompt_logprobs": 1}) == {"needs every token": 1100}
    assert missed(tokens + prompt(100), cache_salt="a") == {
        "another salt": 1100,
        "never stored": 100,
    }
    changed = [*tokens[:600], tokens[600] ^ 1, *tokens[601:]]
    trace = trace_of(server, rig.ask(changed))
    assert (trace["missed"], trace["diverges_at"]) == ({"prompt differs": 588}, 512)


def test_an_engine_keeps_its_name_across_a_restart(engine, own_server):
    server = own_server()
    first, _ = (engine(connector=server.connector()) for _ in range(2))
    server.wait_for_engines(2)
    names = {first.name, f"{first.name}-2"}
    assert set(server.status()["accounts"]) == names
    first.close()
    server.wait_for(lambda status: len(status["engines"]) == 1)
    engine(connector=server.connector())
    server.wait_for_engines(2)
    assert set(server.status()["accounts"]) == names


def test_times_are_counted_for_each_tier_with_the_prefill_that_they_saved(engine, own_server):
    server = own_server()
    rig, tokens = engine(server=server, speed=100), prompt(1100)
    rig.ask(tokens)
    rig.ask(tokens)
    server.wait_until_idle()
    server.clear("ram")
    rig.ask(tokens)
    rig.ask(tokens, cold=False)
    server.wait_until_idle()
    metrics = server.metrics()
    counts = {name: metrics.by(f"kvtier_{name}_seconds_count", "tier") for name in ("wait", "load")}
    assert counts["wait"] == counts["load"] == {"ram": 1, "disk": 1, "remote": 0}
    lookups = metrics.by("kvtier_lookup_seconds_count", "tier")
    assert lookups == {"ram": 1, "disk": 1, "remote": 0, "none": 2}
    waits = metrics.by("kvtier_wait_seconds_sum", "tier")
    assert waits["disk"] > waits["ram"] == 0
    assert metrics.total("kvtier_prefill_saved_seconds_total") == pytest.approx(2 * 1024 / 100)
