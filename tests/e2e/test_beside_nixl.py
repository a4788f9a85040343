"""The set-up that LMCache's P/D users bring, with only names changed, and its other order."""

import sys

import pytest

from kvtier.tools.bench.systems import nixl
from kvtier.tools.harness.processes import free_port, together, wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.vllm import Router
from tests.e2e.forked import ForkedEngine
from tests.support.serving import TINY_FLAGS, ask, prompt, recomputed, settle, sources, tiny_model

pytestmark = pytest.mark.fault(15)


@pytest.fixture(scope="module")
def servers(folder):
    def server(name):
        made = CacheServer(socket=folder / "unused", log=folder / f"{name}-server.log")
        made.port = free_port()
        flags = f"--port {made.port} --http-port {made.url.rpartition(':')[2]} --l1-size-gb 0.2"
        flags += f" --eviction-policy LRU --chunk-size 256 --instance-id {name}"
        made.command = [sys.executable, "-m", "kvtier", "server", *flags.split()]
        return made

    both = server("prefiller"), server("decoder")
    with together(*both):
        yield both


@pytest.fixture(scope="module")
def engines(servers, folder):
    model = tiny_model(folder / "model")

    def engine(name, role, server, order):
        keys = {"lmcache.mp.host": "tcp://localhost", "lmcache.mp.port": server.port}
        ours = {"kv_connector": "KVTierConnector", "kv_role": "kv_both"}
        theirs, env = nixl(role)
        children = [theirs, ours | {"kv_connector_extra_config": keys}][::order]
        multi = {"kv_connector": "MultiConnector", "kv_role": role}
        multi["kv_connector_extra_config"] = {"connectors": children}
        log = folder / f"{name}.log"
        return ForkedEngine(model, *TINY_FLAGS, connector=multi, env=env, log=log)

    made = {
        "prefiller": engine("prefiller", "kv_producer", servers[0], 1),
        "nixl first": engine("nixl-first", "kv_consumer", servers[1], 1),
        "kvtier first": engine("kvtier-first", "kv_consumer", servers[1], -1),
    }
    with together(*made.values()):
        yield made


@pytest.mark.parametrize("order", ["nixl first", "kvtier first"])
def test_nixl_hands_over_and_kvtier_reuses(servers, engines, folder, order):
    prefiller, decoder = engines["prefiller"], engines[order]
    text = " ".join(f"w{token}" for token in prompt())
    with Router([prefiller.url], [decoder.url], folder / "router.log") as router:
        router.model, replies = decoder.model, []
        for expected in ({"computed": 520}, {"ram": 512, "computed": 8}):
            replies.append(reply := ask(router, text))
            assert sources(servers[0], reply) == expected
            assert sources(servers[1], reply) == {"handoff": 519, "computed": 1}
            settle(servers[1], decoder)
            settle(servers[0], prefiller)
    direct = ask(decoder, text)
    assert sources(servers[1], direct) == {"ram": 512, "computed": 8}
    reference = recomputed(decoder, text)
    assert all(reply.agrees_with(reference) for reply in (*replies, direct))
    ours = decoder.metrics().by("vllm:kvtier_prompt_tokens_total", "source")
    assert (ours["handoff"], ours["ram"]) == (2 * 519, 512)
    assert (
        decoder.metrics().total("vllm:prompt_tokens_cached_by_source_total", source="host") == 512
    )
    assert servers[1].metrics().total("kvtier_prompt_tokens_total", instance_id="decoder")
    wait_until(lambda: "kvtier_reuse" in decoder.log.read_text(), "the periodic log line", 30)
