"""vllm-router and Dynamo's indexer read the events, from vLLM's own publisher."""

import time
import uuid
from contextlib import ExitStack

import pytest
from vllm.config import KVEventsConfig

from kvtier.tools.harness.processes import HOST, free_port, together
from kvtier.vllm.scheduler import events
from tests.support.network import Network
from tests.support.routers import MODEL, DynamoIndexer, KvRouter, idle_worker
from tests.support.stores import Valkey
from tests.vllm.conftest import started_server
from tests.vllm.rig import prompt, running
from tests.vllm.test_keys import adapter

# For 512 tokens: Dynamo's matches, and vllm-router's credit, which is 0.8 for RAM and 0.3 below.
IN_RAM, BELOW_RAM, NOWHERE = ((0, 512, 512), 409), ((0, 0, 512), 153), ((0, 0, 0), 0)


class Followed:
    """An engine with both routers subscribed. Its device is small, so it is soon overwritten."""

    def __init__(self, stack, server, model, folder, **arguments):
        self.server, port = server, free_port()
        config = KVEventsConfig(enable_kv_cache_events=True, endpoint=f"tcp://*:{port}")
        connector = server.connector() | {"engine_id": uuid.uuid4().hex}
        rig = running(model, connector, kv_events_config=config, max_model_len=1024, **arguments)
        self.rig = stack.enter_context(rig)
        worker, endpoint = stack.enter_context(idle_worker()), f"tcp://{HOST}:{port}"
        flags = ["--policy", "kv_aware", "--worker-urls", worker, "--kv-event-model", MODEL]
        flags += ["--kv-event-source", f"{worker}={endpoint}", "--kv-event-block-size", "64"]
        self.router = KvRouter(*flags, log=folder / "router.log")
        self.indexer = DynamoIndexer(endpoint, 64, folder / "indexer.log")
        self._stack = stack
        self.start_routers()

    def start_routers(self):
        self._stack.enter_context(together(self.router, self.indexer))
        for process in (self.router, self.indexer):
            self._stack.callback(process.kill)

        def have_subscribed():
            self.rig.ask(tokens := prompt(130), cold=False)
            time.sleep(0.02)
            return any(self.indexer.match(tokens)) and self.router.credit(tokens)

        self.rig.run_until(have_subscribed)

    def ask(self, tokens, **arguments):
        """Afterwards the device has none of it, though no event has cleared all."""
        answer = self.rig.ask(tokens, cold=False, **arguments)
        self.server.wait_until_idle()
        self.rig.blocks.evict_blocks(set(range(1, self.rig.blocks.num_gpu_blocks)))
        return answer

    def expect(self, expected, look):
        deadline = time.monotonic() + 20
        while (found := look()) != expected and time.monotonic() < deadline:
            self.rig.ask([1], cold=False)  # an idle engine publishes nothing
        assert found == expected

    def both_see(self, tokens, expected):
        self.expect(expected, lambda: (self.indexer.match(tokens), self.router.credit(tokens)))


@pytest.fixture
def stack():
    with Network().entered(), ExitStack() as stack:
        yield stack


def test_both_follow_a_chunk_through_the_tiers(stack, model, tmp_path):
    store = stack.enter_context(Valkey(tmp_path / "valkey"))
    server = stack.enter_context(started_server("--remote", store.url))
    engine, tokens = Followed(stack, server, model, tmp_path), prompt(513)
    engine.ask(tokens)
    server.wait_for(lambda status: not status["tiers"]["remote"]["pending_writes"])
    engine.both_see(tokens, IN_RAM)
    server.clear("ram")
    engine.both_see(tokens, BELOW_RAM)
    assert engine.ask(tokens).sources == {"disk": 512, "computed": 1}
    engine.both_see(tokens, IN_RAM)
    server.clear("disk")
    server.clear("ram")
    engine.both_see(tokens, BELOW_RAM)
    server.clear("remote")
    engine.both_see(tokens, NOWHERE)


def test_a_use_tells_both_what_they_never_heard_or_forgot(stack, model, tmp_path, monkeypatch):
    kind = "hybrid"  # its first group is a window
    server, tokens = stack.enter_context(started_server()), prompt(513)
    with running(model, server.connector(), kind, max_model_len=1024) as another:
        another.ask(tokens)
        server.wait_until_idle()
    engine = Followed(stack, server, model, tmp_path, kind=kind)
    assert engine.ask(tokens).cached == 512
    engine.both_see(tokens, IN_RAM)

    assert engine.rig.core.reset_prefix_cache()
    engine.both_see(tokens, NOWHERE)
    engine.ask(tokens)
    engine.both_see(tokens, IN_RAM)

    engine.router.kill()
    engine.indexer.kill()
    engine.start_routers()
    engine.both_see(tokens, NOWHERE)
    monkeypatch.setattr(events, "_REPEAT_SECONDS", 0)
    engine.ask(tokens)
    engine.both_see(tokens, IN_RAM)


def test_dynamo_keeps_adapters_and_salts_apart_and_hears_of_an_erasure(stack, model, tmp_path):
    server, tokens = stack.enter_context(started_server()), prompt(513)
    engine = Followed(stack, server, model, tmp_path, enable_lora=True)
    salt = "dynamo-cache-salt:acme"  # as Dynamo's workers pass it to vLLM
    engine.ask(tokens, **adapter(tmp_path / "adapter", b"lora", 1))
    engine.ask(tokens, cache_salt=salt)

    def matches():
        queries = {}, {"lora_name": "adapter"}, {"cache_salt": "acme"}, {"cache_salt": "other"}
        return [engine.indexer.match(tokens, **each) for each in queries]

    engine.expect([NOWHERE[0], IN_RAM[0], IN_RAM[0], NOWHERE[0]], matches)
    server.post("/clear", {"tenant": salt})
    engine.expect([NOWHERE[0], IN_RAM[0], NOWHERE[0], NOWHERE[0]], matches)
