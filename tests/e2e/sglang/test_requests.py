"""What requests get from one engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

from kvtier.protocol import keys
from tests.e2e.sglang.engines import (
    ForkedSglang,
    ask,
    ask_together,
    check_hit,
    check_restores,
    control,
    miss,
    recomputed,
)
from tests.support.servers import kvtier, until
from tests.support.serving import post, prompt, settle, sources, stories, tiny_model


@pytest.fixture(scope="module")
def engine(server, folder):
    model = tiny_model(folder / "llama")
    with ForkedSglang(model, server, "--enable-metrics", log=folder / "engine.log") as engine:
        yield engine


@pytest.mark.parametrize(("length", "hit"), [(520, 512), (700, 512), (512, 448)])
def test_ram_and_disk_give_whole_chunks_but_for_the_last_page(server, engine, length, hit):
    check_restores(server, engine, length, hit)


def test_a_load_goes_on_from_the_middle_of_a_chunk_on_the_device(server, engine):
    tokens = prompt(800)
    cold = miss(server, engine, tokens)
    ask(engine, tokens[:330])
    warm = ask(engine, tokens)
    assert sources(server, warm) == {"device": 320, "ram": 448, "computed": 32}
    assert warm.agrees_with(cold)


def test_the_next_turn_finds_the_answer(server, engine):
    tokens = prompt(490)
    tokens += miss(server, engine, tokens, max_tokens=30).tokens + prompt(10)
    check_hit(server, engine, tokens, recomputed(engine, tokens))


def test_what_only_the_device_still_has_is_stored_again(server, engine):
    tokens = prompt()
    cold = ask(engine, tokens)
    until(lambda: not server.status()["tickets"])
    server.clear()
    assert sources(server, ask(engine, tokens)) == {"device": 512, "computed": 8}
    settle(server, engine)
    check_hit(server, engine, tokens, cold)


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_six_queued_prompts_all_hit_with_room_for_three(server, engine, tier):
    prompts = [prompt(580) for _ in range(6)]
    colds = [miss(server, engine, tokens) for tokens in prompts]
    if tier == "disk":
        server.clear("ram")
    for cold, warm in zip(colds, ask_together(server, engine, prompts), strict=True):
        assert sources(server, warm) == {tier: 512, "computed": 68}
        assert warm.agrees_with(cold)


def test_a_device_hit_that_is_evicted_in_the_queue_is_loaded(server, engine):
    settle(server, engine)
    tokens = prompt()
    cold = ask(engine, tokens)
    until(lambda: not server.status()["tickets"])
    _, warm = ask_together(server, engine, [prompt(1800), tokens])
    assert warm.cached == 512 and sources(server, warm)["ram"] > 256
    assert warm.agrees_with(cold)


def test_branches_share_one_load(server, engine):
    trunk = prompt()
    miss(server, engine, trunk)
    branches = [trunk + prompt(10) for _ in range(4)]
    replies = ask_together(server, engine, branches)
    counted = [sources(server, reply) for reply in replies]
    assert counted == [{"ram": 512, "computed": 18}] + [{"device": 512, "computed": 18}] * 3
    for tokens, reply in zip(branches, replies, strict=True):
        assert reply.agrees_with(recomputed(engine, tokens))


def test_a_long_miss_does_not_overtake_a_hit(server, engine):
    tokens = prompt()
    miss(server, engine, tokens)
    hit, long = ask_together(server, engine, [tokens, prompt(1200)], max_tokens=1)
    assert hit.params["response_sent_to_client_ts"] < long.params["response_sent_to_client_ts"]


def test_log_probabilities_of_the_prompt_limit_the_hit(server, engine):
    tokens = prompt()
    cold = miss(server, engine, tokens, logprob_start_len=0)
    assert stories(server, cold)[-1]["missed"] == {"needs every token": 520}
    assert miss(server, engine, tokens).agrees_with(cold)
    warm = check_hit(server, engine, tokens, cold, hit=320, logprob_start_len=330)
    assert len(warm.params["input_token_logprobs"]) == 190


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_two_salts_share_nothing(server, engine, field):
    tokens = prompt()
    cold = miss(server, engine, tokens)
    for salt in ("alice", "bob"):
        miss(server, engine, tokens, **{field: salt})
        check_hit(server, engine, tokens, cold, **{field: salt})


def test_a_tenant_is_counted_explained_and_erased(server, engine):
    tokens = prompt()
    cold = miss(server, engine, tokens, cache_salt="carol")
    other = miss(server, engine, tokens, cache_salt="dave")
    story = stories(server, other)[-1]
    assert story["tenant"] == keys.tenant_id("dave").hex() and "salt" in str(story["missed"])
    done = kvtier("clear", "--socket", server.socket, "--tenant", "carol")
    assert done.returncode == 0, done.stderr
    miss(server, engine, tokens, cache_salt="carol")
    check_hit(server, engine, tokens, cold, cache_salt="dave")


@pytest.mark.parametrize(
    ("params", "stored"),
    [
        ({"kvtier": {"store": False}}, 0),
        ({"kvtier_store": 0}, 0),
        ({"kvtier_stroe": 0}, 0),
        ({"max_offload_tokens": 300}, 256),
    ],
)
def test_opt_outs(server, engine, params, stored):
    tokens = prompt()
    miss(server, engine, tokens, custom_params=params)
    assert ask(engine, tokens).cached == stored


def test_the_openai_route_has_salts_opt_outs_and_ids(server, engine):
    def complete(**extra):
        body = {"model": engine.model, "prompt": tokens, "max_tokens": 1, "cache_salt": "erin"}
        reply = json.loads(post(f"{engine.url}/v1/completions", body | extra))
        settle(server, engine)
        return json.loads(server.call(f"/requests/{reply['id']}"))["engines"][-1]

    tokens = prompt()
    assert complete(custom_params={"kvtier_store": False})["tenant"] == keys.tenant_id("erin").hex()
    assert complete()["tokens"] == {"computed": 520}
    assert complete()["tokens"] == {"ram": 512, "computed": 8}


def test_hints_retain_and_release(server, engine):
    def retained():
        return server.metrics().total("kvtier_tenant_retained_bytes")

    action = {"action_id": "1", "action_type": "cpu.retain", "action_version": "1"}
    actions = [action | {"payload": {"lease_id": "plan"}}]
    ask(
        engine,
        prompt(),
        kv_hints={"protocol_version": "0.1", "message_id": "1", "actions": actions},
    )
    until(retained)
    ask(engine, prompt(10), custom_params={"kvtier": {"release": "plan"}})
    until(lambda: not retained())
    ask(engine, prompt(), custom_params={"kvtier": {"retain": "plan-42"}})
    until(retained)


def test_status_and_both_metrics_count_a_hit(server, engine):
    def counts():
        ours, theirs = server.metrics(), engine.metrics()
        return [
            ours.total("kvtier_prompt_tokens_total", source="ram", engine=engine.model),
            theirs.total("sglang:linker_load_tokens_total"),
            theirs.total("sglang:linker_offload_tokens_total"),
        ]

    settle(server, engine)
    before, tokens = counts(), prompt()
    check_hit(server, engine, tokens, miss(server, engine, tokens))
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [512] * 3
    (status,) = server.status()["engines"]
    assert status["ready"] and status["namespace"]["sglang"] == "1.0.1"
    requests = server.metrics().total("kvtier_requests_total")
    engine.call("/health_generate")
    settle(server, engine)
    assert server.metrics().total("kvtier_requests_total") == requests > 0


def test_a_retracted_request_loads_its_prompt_again(server, engine):
    tokens = prompt()
    expected = recomputed(engine, tokens, max_tokens=20)
    settle(server, engine)
    before = engine.metrics().total("sglang:linker_load_tokens_total")
    used = server.status()["tiers"]["ram"]["used_bytes"]
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(ask, engine, tokens, 400)
        until(lambda: server.status()["tiers"]["ram"]["used_bytes"] >= used + 512 * 2048)
        control(engine, "pause_generation", mode="retract")
        engine.reset_device_cache()
        control(engine, "continue_generation")
    assert reply.result().params["num_retractions"] == 1
    assert reply.result().tokens[:20] == expected.tokens
    assert engine.metrics().total("sglang:linker_load_tokens_total") - before == 512


def test_a_disk_slower_than_the_measured_prefill_is_not_waited_for(lab, engine):
    server = lab.server("--disk", lab.disk, "--disk-size", "100MB", ram="64MB")
    log = lab.folder / "engine.log"
    with ForkedSglang(engine.model, server, log=log, prefill_speed=None) as measuring:
        prompts = [prompt() for _ in range(2)]
        colds = [miss(server, measuring, tokens) for tokens in prompts]
        server.stop()
        server.command += ["--disk-bandwidth", "500KB"]
        server.start().wait().wait_for_engines()
        replies = []
        for tokens in prompts:
            replies.append(ask(measuring, tokens))
            until(lambda: server.disk().queues[0].read_bytes)
        assert all(reply.agrees_with(cold) for reply, cold in zip(replies, colds, strict=True))
        # The first reads show how slow it is.
        story = stories(server, replies[-1])[-1]
        assert story["missed"].get("cheaper to recompute") == 512, story


def test_a_detached_linker_leaves_a_working_engine(server, engine):
    """It is this engine's last test."""
    tokens = prompt()
    cold = miss(server, engine, tokens)
    engine.call("/unified-cache/external-linker", "DELETE")
    until(lambda: not server.status()["engines"])
    uncached = ask(engine, tokens)
    assert uncached.cached == 0 and uncached.agrees_with(cold)
    with pytest.raises(HTTPError) as refusal:
        engine.call("/unified-cache/external-linker", "PUT")
    assert "restart the engine" in refusal.value.read().decode()
    assert ask(engine, tokens).cached == 512
