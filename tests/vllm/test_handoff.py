"""Prefill and decode on separate engines, when things go well and when they do not."""

import json

import pytest

from tests.vllm.rig import prompt

PREFILL = {"do_remote_decode": True}


@pytest.mark.fault(14)
def test_a_hand_off_is_never_reuse_and_the_next_turn_is(engine, server):
    prefillers = [engine(role="kv_producer") for _ in range(2)]
    decoders = [engine(role="kv_consumer") for _ in range(2)]
    tokens, turns = prompt(700), []
    for prefiller, decoder in zip(prefillers, decoders, strict=True):
        first = prefiller.ask(tokens, params=PREFILL)
        second = decoder.ask(tokens, 100, params=first.params)
        turns.append((first.sources, second.sources, second.cached))
        tokens += second.tokens + prompt(20)
    assert turns == [
        ({"computed": 700}, {"handoff": 699, "computed": 1}, 699),
        ({"ram": 768, "computed": 52}, {"handoff": 819, "computed": 1}, 819),
    ]
    server.wait_until_idle()
    metrics = server.metrics()
    for rig in (*prefillers, *decoders):
        for source, count in rig.counted.items():
            labels = {"engine": rig.name, "source": source}
            assert metrics.total("kvtier_prompt_tokens_total", **labels) == count
    assert server.status()["handoffs"] == 0


def test_chunks_move_while_prefill_still_runs(engine, server):
    prefiller = engine(role="kv_producer")
    answer = prefiller.add(prompt(4000), params=PREFILL)
    while not prefiller.tracker.stores.pending:
        prefiller.step()
    prefiller.step()
    prefiller.step()
    server.wait_for(lambda status: status["tiers"]["ram"]["chunks"] >= 2)
    assert not answer.tokens
    prefiller.abort(answer)
    prefiller.drain()
    server.wait_for(lambda status: not status["handoffs"])


def test_a_decoder_waits_for_chunks_that_are_still_on_their_way(engine):
    prefiller, decoder = engine(role="kv_producer", async_scheduling=False), engine()
    tokens = prompt(300)
    first = prefiller.add(tokens, params=PREFILL)
    prefiller.run_until(lambda: first.params)
    second = decoder.add(tokens, params=first.params)
    for _ in range(20):
        decoder.step()
    assert not second.tokens
    prefiller.drain()
    decoder.drain()
    assert second.cached == 299


def test_a_decoder_recomputes_what_a_dead_prefiller_had_not_stored(engine, server):
    prefiller, decoder = engine(role="kv_producer", async_scheduling=False), engine()
    tokens = prompt(700)
    first = prefiller.add(tokens, params=PREFILL)
    prefiller.run_until(lambda: first.params)
    server.wait_for(lambda status: status["tiers"]["ram"]["chunks"] == 2)
    prefiller.close()
    second = decoder.ask(tokens, params=first.params)
    assert second.sources == {"handoff": 512, "computed": 188}
    (trace,) = json.loads(server.call(f"/requests/{second.id}"))["engines"]
    assert trace["missed"] == {"too late": 188}


def test_a_hand_off_larger_than_the_pool_still_ends(engine, own_server):
    server = own_server("--ram", "50kB", "--disk-size", "50kB")
    rig, tokens = engine(server=server), prompt(4000)
    answer = rig.ask(tokens, params=rig.ask(tokens, params=PREFILL).params)
    assert 0 < answer.cached < 3999


@pytest.mark.parametrize("name", [None, 7, "../x" * 8, "0" * 32, "the real one"])
def test_a_hand_off_gives_nothing_to_another_prompt(engine, name):
    rig, tokens = engine(), prompt(600)
    params = rig.ask(tokens, params=PREFILL).params
    tokens[590] ^= 1
    wrong = params if name == "the real one" else params | {"kvtier_handoff": name}
    assert rig.ask(tokens, params=wrong).cached == 512
    tokens[590] ^= 1
    assert rig.ask(tokens, params=params).cached in (512, 599)


def test_a_preempted_prefiller_still_hands_over(engine, server):
    prefiller, decoder = engine(role="kv_producer", async_scheduling=False), engine()
    tokens = prompt(2000)
    first = prefiller.add(tokens, params=PREFILL)
    prefiller.run_until(lambda: prefiller.scheduler.running)
    prefiller.scheduler._preempt_request(prefiller.scheduler.running.pop(), 0)
    prefiller.drain()
    assert decoder.ask(tokens, params=first.params).sources == {"handoff": 1999, "computed": 1}
    server.wait_for(lambda status: not status["handoffs"])
