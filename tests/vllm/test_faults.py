"""After each fault, every request ends, no step has read wrong KV, and nothing is left held."""

import json
import os
import random
import signal

import pytest

from kvtier.engine.copiers.base import NO_FENCE
from kvtier.engine.copiers.gpu import Gpu
from kvtier.tools.harness.processes import wait_until
from tests.support.servers import frozen
from tests.vllm.rig import prompt

KINDS = ["full", "hybrid"]
PREFILL = {"do_remote_decode": True}


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)


def explained(server, answer):
    return json.loads(server.call(f"/requests/{answer.id}"))["engines"][0]


def begin_load(rig, tokens):
    """A request whose load vLLM has admitted, but that the workers have not been told of."""
    rig.drain()
    assert rig.core.reset_prefix_cache()
    answer = rig.add(tokens, 3)
    ticket = rig.tracker.requests[answer.id].ticket
    wait_until(lambda: rig.tracker.session.poll() or ticket.result, "the answer")
    assert ticket.result.hit
    return answer


@pytest.mark.fault(2)
@pytest.mark.fault(14)
@pytest.mark.parametrize(("kind", "kept"), [("full", 512), ("hybrid", 0)])
def test_a_load_that_fails_its_checksum_is_recomputed_once(engine, server, kind, kept):
    rig, tokens = engine(kind), prompt(1100)
    rig.ask(tokens[:513])
    first = server.files()
    rig.ask(tokens)
    server.clear("ram")
    for path in set(server.files()) - set(first):
        flip_a_byte(path)
    answer = rig.ask(tokens)
    # A prefetch may notice before the load is admitted, and then even a hybrid keeps the start.
    assert answer.cached in (kept, 512)
    assert answer.sources.get("disk", 0) == answer.cached == 1100 - answer.sources["computed"]
    assert "failed its checksum" in explained(server, answer)["missed"]
    assert rig.ask(tokens).cached == 1024


@pytest.mark.fault(4)
@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_that_vanishes_after_its_lookup_is_recomputed(engine, server, kind):
    rig, tokens = engine(kind), prompt(1100)
    rig.ask(tokens)
    answer = begin_load(rig, tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.tracker.session, "poll", lambda **_: None)  # the news comes too late
        server.clear()
        rig.run_until(lambda: rig.tracker.loads.under_way)
    rig.drain()
    assert (len(answer.tokens), answer.cached) == (3, 0)


@pytest.mark.fault(2)
@pytest.mark.fault(14)
@pytest.mark.parametrize("kind", KINDS)
def test_preempted_requests_resume_from_the_cache(engine, kind):
    # All four prompts fit at once. Three whole answers do not, so the fourth loses every block.
    rig = engine(kind, blocks=30 if kind == "full" else 48, max_model_len=1200)
    answers = [rig.add(prompt(260), 450) for _ in range(4)]
    requests = list(rig.scheduler.requests.values())
    rig.run_until(lambda: len(rig.scheduler.running) == 4)
    loads, order = [], rig.tracker.loads.order
    rig.tracker.loads.order = lambda state, tables: (loads.append(state), order(state, tables))
    rig.drain()
    assert any(request.num_preemptions for request in requests) and loads
    assert all(len(answer.tokens) == 450 for answer in answers)
    assert sum(rig.counted.values()) == rig.counted["computed"] == 4 * 260


@pytest.mark.fault(6)
def test_a_thousand_cancelled_requests_leave_nothing_behind(engine, server):
    rig, prefiller, choose = engine(), engine(role="kv_producer"), random.Random(6)
    prompts = [prompt(800) for _ in range(12)]
    for tokens in prompts:
        rig.ask(tokens)
    stages = set()
    for turn in range(50):
        server.clear("ram")
        rig.drain()
        assert rig.core.reset_prefix_cache()
        handed = prompt(300)
        params = prefiller.ask(handed, params=PREFILL).params
        answers = [rig.add(handed, 50, params=params)]
        answers += [rig.add(choose.choice(prompts), 50) for _ in range(19)]
        choose.shuffle(answers)
        if turn % 10 == 0:
            rig.run_until(lambda: rig.scheduler.running)
        for answer in answers:
            if request := rig.scheduler.requests.get(answer.id):
                stages.add(request.status.name)
            rig.abort(answer)
            if choose.random() < 0.4:
                rig.step()
    rig.drain()
    server.wait_until_idle()
    assert stages == {"WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING"}
    assert server.status()["handoffs"] == 0
    tracker = rig.tracker
    assert not (tracker.requests or tracker.session._open)
    assert not (tracker.loads.under_way or tracker.stores.pending)


@pytest.mark.fault(5)
def test_an_engine_may_start_before_its_server_and_outlive_it(engine, server):
    server.kill()
    rig, tokens = engine(), prompt(600)
    assert rig.ask(tokens).cached == 0
    server.start().wait().wait_for_engines()
    assert [rig.ask(tokens).cached for _ in range(2)] == [0, 512]
    server.wait_until_idle()
    answer = begin_load(rig, tokens)
    with frozen(server):
        rig.run_until(lambda: rig.tracker.loads.under_way)
        os.kill(server.pid, signal.SIGKILL)
    rig.drain()
    assert (len(answer.tokens), answer.cached) == (3, 0)
    wait_until(lambda: not rig.workers[0].gpu.registered, "the dead pool to be let go")
    server.kill()
    server.start().wait().wait_for_engines()
    assert rig.ask(tokens).sources == {"disk": 512, "computed": 88}


@pytest.mark.fault(5)
def test_autostart_leaves_a_standalone_server_its_socket(engine, server, monkeypatch):
    monkeypatch.setattr("kvtier.engine.embedded._PAUSE_SECONDS", (0,))
    connector = server.connector(autostart=True, ram="4MB", http_port=0)
    rig, tokens = engine(connector=connector), prompt(600)
    rig.ask(tokens)
    server.wait_until_idle()
    server.kill()
    assert engine(connector=connector).ask(tokens).cached == 0
    server.start().wait().wait_for_engines(2)
    assert rig.ask(tokens).sources == {"disk": 512, "computed": 88}


@pytest.mark.fault(5)
def test_a_frozen_server_holds_up_one_request_and_no_later_one(engine, server):
    rig, tokens = engine(), prompt(600)
    rig.ask(tokens)
    with frozen(server):
        assert rig.ask(tokens).cached == 0
        assert rig.core.reset_prefix_cache()
        later = rig.add(tokens)
        assert rig.scheduler.connector.get_num_new_matched_tokens(
            rig.scheduler.requests[later.id], 0
        ) == (0, False)
        rig.drain()
    wait_until(lambda: rig.ask(tokens).cached == 512, "caching to resume")


@pytest.mark.fault(5)
def test_a_server_that_freezes_during_a_load_costs_that_load(engine, server):
    rig, tokens = engine(), prompt(600)
    rig.ask(tokens)
    answer = begin_load(rig, tokens)
    with frozen(server):
        rig.drain()
    assert (len(answer.tokens), answer.cached) == (3, 0)
    wait_until(lambda: rig.ask(tokens).cached == 512, "caching to resume")


def test_a_waiting_request_is_read_while_another_uses_the_whole_budget(engine, server):
    rig, tokens = engine(), prompt(1100)
    rig.ask(tokens)
    assert rig.core.reset_prefix_cache()
    server.clear("ram")
    long = rig.add(prompt(4000))
    rig.run_until(lambda: rig.scheduler.running)
    asked, plan_load = [], rig.side.plan_load
    rig.side.plan_load = lambda *args: asked.append(args) or plan_load(*args)
    waiting = rig.add(tokens)
    rig.step()
    wait_until(lambda: "read" in explained(server, waiting)["timeline"], "the prefetch")
    assert not asked and not long.tokens
    before = server.status()["prefetches"]
    rig.drain()
    assert waiting.cached == 1024
    assert server.status()["prefetches"] == before | {"on_time": before["on_time"] + 4}


@pytest.mark.fault(7)
def test_a_disk_slower_than_prefill_is_not_waited_for(engine, own_server):
    server = own_server("--disk-bandwidth", "200kB")
    rig, tokens = engine(server=server, speed=30_000), prompt(1100)
    rig.ask(tokens)
    server.clear("ram")
    answer = rig.ask(tokens)
    assert answer.sources == {"computed": 1100}
    assert explained(server, answer)["missed"]["cheaper to recompute"] == 1024
    server.wait_until_idle()
    server.clear("ram")
    assert rig.ask(tokens[:513]).cached == 0  # that puts the start back in RAM
    server.wait_until_idle()
    assert rig.ask(tokens).sources == {"ram": 512, "computed": 588}
    server.clear("ram")
    assert engine(server=server, speed=100).ask(tokens).sources == {"disk": 1024, "computed": 76}


@pytest.mark.fault(4)
def test_a_prefix_larger_than_the_pool_streams_through_it(engine, own_server):
    server = own_server("--ram", "100kB")  # six chunks
    rig, tokens = engine(server=server), prompt(4000)
    rig.ask(tokens)
    server.clear("ram")
    assert rig.ask(tokens).sources == {"disk": 3840, "computed": 160}


def test_the_double_finds_a_missing_fence(engine, monkeypatch):
    monkeypatch.setattr(Gpu, "fence", lambda self: NO_FENCE)
    rig, tokens = engine(), prompt(600)
    rig.ask(tokens)
    with pytest.raises(AssertionError):
        rig.ask(tokens)
    assert rig.wrong
