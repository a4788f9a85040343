"""A real model on two engines. They are a prefiller and a decoder, and serve alone as well."""

import json
import os
import shutil
import signal

import pytest

from kvtier.tools.harness.processes import together, wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.vllm import Engine, Router
from tests.e2e.forked import ForkedEngine
from tests.support.serving import (
    FLAGS,
    SMOLLM,
    ask,
    check_fan_out,
    check_restores,
    download_smollm,
    post,
    prompt,
    recomputed,
    settle,
    sources,
    stories,
)
from tests.support.stores import Valkey

TOKENS = 260  # one chunk: this model computes slowly on a CPU


@pytest.fixture(scope="module")
def engines(server, folder):
    """The second reaches its server through a link, so that a test can move it to another.

    It is not forked, so the two share KV only if keys do not depend on the process that made them.
    """
    download_smollm()
    (folder / "link").symlink_to(server.socket)
    producer = server.connector("kv_producer")
    consumer = server.connector("kv_consumer", socket=str(folder / "link"))
    first = ForkedEngine(SMOLLM, *FLAGS, connector=producer, log=folder / "first.log")
    second = Engine(SMOLLM, *FLAGS, connector=consumer, log=folder / "second.log")
    with together(first, second):
        yield first, second


@pytest.fixture
def first(server, engines):
    server.start().wait().wait_for_engines(2)
    return engines[0]


@pytest.fixture
def second(first, engines):
    return engines[1]


def test_every_tier_gives_the_output_of_a_recompute(server, first):
    check_restores(server, first)
    cached = first.metrics().by("vllm:prompt_tokens_cached_by_source_total", "source")
    assert (cached["host"], cached["disk"], cached["p2p"]) == (512, 512, 519)
    ours = first.metrics().by("vllm:kvtier_prompt_tokens_total", "source")
    assert (ours["ram"], ours["disk"], ours["handoff"]) == (512, 512, 519)
    wait_until(lambda: "kvtier_reuse=" in first.log.read_text(), "the periodic log line", 30)
    assert first.log.read_text().count("copies are exact on the CPU") == 1


@pytest.mark.fault(23)
def test_branches_share_one_load(server, first):
    check_fan_out(server, first)


@pytest.mark.fault(1)
def test_two_engines_share_a_server_but_not_across_salts(server, first, second):
    tokens = prompt(TOKENS)
    cold = ask(first, tokens)
    settle(server, first)
    warm = ask(second, tokens)
    assert sources(server, warm) == {"ram": 256, "computed": 4}
    assert warm.agrees_with(cold)
    assert recomputed(second, tokens).agrees_with(cold)


@pytest.mark.fault(2)
def test_a_flipped_byte_on_disk_is_a_counted_miss(server, first, folder):
    server.clear()
    tokens = prompt(TOKENS)
    cold = ask(first, tokens)
    settle(server, first)
    server.clear("ram")
    (path,) = folder.glob("disk/kvtier/v1/*/*")
    with path.open("r+b") as file:
        flipped = os.pread(file.fileno(), 1, 1_000_003)[0] ^ 0x40
        os.pwrite(file.fileno(), bytes([flipped]), 1_000_003)
    again = ask(first, tokens)
    assert again.agrees_with(cold) and again.cached == 0
    assert "failed its checksum" in stories(server, again)[0]["missed"]
    settle(server, first)
    assert ask(first, tokens).cached == 256


@pytest.mark.fault(5)
def test_a_frozen_or_dead_server_costs_only_recomputation(server, first):
    tokens = prompt(TOKENS)
    cold = ask(first, tokens)
    settle(server, first)
    for fault in (lambda: os.kill(server.pid, signal.SIGSTOP), server.kill):
        fault()
        reply = ask(first, tokens)
        assert reply.agrees_with(cold) and reply.cached == 0
        first.reset_device_cache()
    server.start().wait().wait_for_engines(2)
    assert sources(server, ask(first, tokens)) == {"disk": 256, "computed": 4}


@pytest.mark.fault(14)
def test_prefill_and_decode_behind_the_router(server, first, second, folder):
    text = " the sea" * 110
    with Router([first.url], [second.url], folder / "router.log") as router:
        router.model, before = SMOLLM, server.metrics()
        reply = ask(router, text, max_tokens=40)
        prefill, decode = stories(server, reply)
        assert prefill["tokens"] == {"computed": 220}
        assert decode["tokens"] == {"handoff": 219, "computed": 1}
        assert reply.cached == 0
        assert reply.agrees_with(recomputed(second, text, max_tokens=40))
        settle(server, first, second)
        later = ask(router, text + reply.text + " and")
        prefill, decode = stories(server, later)
        assert prefill["tokens"]["ram"] == later.cached == 256  # the decoder computed its end
        assert decode["tokens"]["computed"] == 1
    name = "kvtier_prompt_tokens_total"
    assert server.metrics().total(name, source="ram") - before.total(name, source="ram") == 256


@pytest.mark.fault(9)
def test_the_disk_quota_holds_across_a_restart_and_a_broken_disk_costs_nothing(
    server, first, folder
):
    quota, disk = 13_000_000, folder / "small"  # one chunk
    flags = ["--ram", "100MB", "--disk", str(disk), "--disk-size", f"{quota}B"]
    small = CacheServer(*flags, socket=server.socket, log=folder / "small.log")

    def write():
        tokens = prompt(TOKENS)
        cold = ask(first, tokens)
        settle(small, first)
        assert ask(first, tokens).agrees_with(cold)
        return sum(path.stat().st_size for path in disk.glob("kvtier/v1/*/*"))

    server.stop()
    with small:
        small.wait_for_engines()
        assert 0 < write() <= quota
    with small:
        small.wait_for_engines()
        assert 0 < write() <= quota
        shutil.rmtree(disk / "kvtier/v1")
        (disk / "kvtier/v1").touch()  # unlike a read-only folder, this stops root too
        assert write() == 0
        (disk / "kvtier/v1").unlink()
        wait_until(write, "writes to resume")


@pytest.mark.fault(11)
def test_kv_outlives_kill_9_of_the_engine_and_the_server(server, first):
    tokens = prompt(TOKENS)
    cold = ask(first, tokens)
    settle(server, first)
    first.kill()
    server.kill()
    with_both_back = [server.start(), first.start()]
    for process in with_both_back:
        process.wait()
    warm = ask(first, tokens)
    assert sources(server, warm) == {"disk": 256, "computed": 4}
    assert warm.agrees_with(cold)


def test_callers_hints_and_ids_pass_through_vllms_routes(server, first):
    server.clear()
    tokens = prompt(TOKENS)
    ask(first, tokens, kv_transfer_params={"kvtier": {"store": False}})
    ask(first, prompt(TOKENS), vllm_xargs={"kvtier_store": 0})
    settle(server, first)
    assert not server.status()["tiers"]["ram"]["chunks"]

    hints = {"kvtier": {"retain": "session", "warm": {"lease": 1}}}
    reply = ask(first, tokens, {"X-Request-Id": "mine"}, cache_salt="s", kv_transfer_params=hints)
    settle(server, first)
    assert "kvtier.warm" in reply.params["kvtier_errors"][0]
    (trace,) = json.loads(server.call("/requests/mine"))["engines"]
    assert server.status()["tenants"][trace["tenant"]]["retained_bytes"]

    body = {"model": first.model, "input": "Hello", "max_output_tokens": 2}
    response = json.loads(post(f"{first.url}/v1/responses", body))
    assert json.loads(server.call(f"/requests/{response['id']}"))["engines"]


def test_two_nodes_share_a_remote_and_serve_on_without_it(server, first, second, folder):
    """Comes last: it takes the second engine's link away."""
    remote = Valkey(folder / "valkey")
    server.stop()
    (folder / "link").unlink()
    nodes = [
        CacheServer(
            "--ram", "200MB", "--remote", remote.url, socket=path, log=folder / f"{name}.log"
        )
        for name, path in (("node-1", server.socket), ("node-2", folder / "link"))
    ]
    with (
        remote,
        together(*nodes),
        Router([first.url], [second.url], folder / "router.log") as router,
    ):
        for node in nodes:
            node.wait_for_engines()
        tokens = prompt(TOKENS)
        cold = ask(first, tokens)
        settle(nodes[0], first)
        warm = ask(second, tokens)
        assert sources(nodes[1], warm) == {"remote": 256, "computed": 4}
        assert warm.agrees_with(cold)

        router.model, text = SMOLLM, " a ship" * 140
        handed = ask(router, text)
        assert sources(nodes[1], handed) == {"handoff": 279, "computed": 1}
        assert handed.agrees_with(recomputed(second, text))

        tokens = prompt(TOKENS)
        cold = ask(first, tokens)
        settle(nodes[0], first)
        remote.kill()
        alone = ask(second, tokens)
        assert alone.agrees_with(cold) and alone.cached == 0
