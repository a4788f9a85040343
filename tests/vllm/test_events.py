"""The KV events that vLLM publishes for kvtier's tiers. `test_routers.py` has their readers."""

from collections import Counter

import msgspec
import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvtier.vllm.scheduler import events
from tests.vllm.rig import prompt
from tests.vllm.test_keys import adapter
from tests.vllm.test_restore import CONTEXT_PARALLEL
from tests.vllm.test_write_back import DEVICE_CHUNKS, diskless  # noqa: F401

ON = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}
BLOCKS_IN_CHUNK = 4


class Subscriber:
    """Counts each block's stores and removals in kvtier's media, as Dynamo's workers do."""

    def __init__(self, rig):
        self.rig, self.steps, self.counts = rig, [], Counter()
        rig.scheduler.kv_event_publisher.publish = self._receive

    def _receive(self, batch):
        self.steps.append(batch.events)
        for event in batch.events:
            if not isinstance(event, AllBlocksCleared) and event.medium != "GPU":
                for block in event.block_hashes:
                    self.counts[event.medium, block] += 1 if isinstance(event, BlockStored) else -1
                    assert self.counts[event.medium, block] in (0, 1)

    @property
    def chunks(self):
        blocks = Counter(medium for medium, _ in self.counts.elements())
        return {medium: count / BLOCKS_IN_CHUNK for medium, count in blocks.items()}

    def of(self, kind, medium):
        published = (event for step in self.steps for event in step)
        return [event for event in published if isinstance(event, kind) and event.medium == medium]

    def wait_until(self, condition):
        """An idle engine publishes nothing, and it may be idle before the server has its store."""
        self.rig.run_until(lambda: self.rig.ask([1], cold=False) and condition())

    def wait_for(self, **chunks):
        self.wait_until(lambda: self.chunks == chunks)


def blocks_in(published):
    """All that the events say of each block, as a subscriber decodes it."""
    blocks = {}
    for event in msgspec.msgpack.decode(msgspec.msgpack.encode(published)):
        size, parent = event["block_size"], event["parent_block_hash"]
        for at, block in enumerate(event["block_hashes"]):
            blocks[block] = {
                "parent": parent,
                "tokens": event["token_ids"][at * size : (at + 1) * size],
                "lora": (event["lora_id"], event["lora_name"]),
                "extra_keys": event["extra_keys"][at],
                "ahead": event.get("lookahead_token_ids", {at: None})[at],
            }
            parent = block
    return blocks


@pytest.mark.parametrize("kind", ["full", "draft"])
def test_blocks_are_described_as_vllm_describes_them(engine, model, tmp_path, kind):
    speculation = {"method": "eagle", "model": str(model), "num_speculative_tokens": 2}
    draft = {"speculative_config": speculation, "async_scheduling": False}
    rig = engine(kind, enable_lora=True, **ON | (draft if kind == "draft" else {}))
    rig.scheduler._try_schedule_encoder_inputs = lambda _, start, count, budget, **__: (
        ([], count, budget, [], [])  # the fake model has no encoder
    )
    places = {"cat": (200, 100), "dog": (310, 5), "eel": (384, 20)}
    media = [
        MultiModalFeatureSpec(None, "image", n, PlaceholderRange(*p)) for n, p in places.items()
    ]
    everything = {"cache_salt": "salt", "mm_features": media} | adapter(tmp_path, b"lora", 1)
    for arguments, first_keys in (({}, None), (everything, ["adapter", "salt"])):
        subscriber = Subscriber(rig)
        rig.ask(prompt(600), cold=False, **arguments)
        subscriber.wait_for(CPU=2, DISK=2)
        ours, its = (blocks_in(subscriber.of(BlockStored, each)) for each in ("CPU", "GPU"))
        assert list(ours.items()) == list(its.items())[:8]
        assert next(iter(ours.values()))["extra_keys"] == first_keys
        assert blocks_in(subscriber.of(BlockStored, "DISK")) == ours


@pytest.mark.parametrize(
    "model_shape",
    [{"kind": "recurrent", "block_size": 256}, {"kind": "mla"} | CONTEXT_PARALLEL],
    ids=["recurrent", "context parallel"],
)
def test_the_blocks_are_those_of_full_attention(engine, model_shape):
    subscriber = Subscriber(rig := engine(**model_shape | ON))
    rig.ask(prompt(513))
    its = [e for e in subscriber.of(BlockStored, "GPU") if "attention" in e.kv_cache_spec_kind]
    assert its
    subscriber.wait_until(lambda: blocks_in(subscriber.of(BlockStored, "CPU")) == blocks_in(its))


def test_an_output_is_announced_and_an_opt_out_is_not(engine):
    subscriber = Subscriber(rig := engine(**ON))
    rig.ask(prompt(600), params={"kvtier": {"store": False}})
    answer = rig.ask(prompt(500), 20)
    subscriber.wait_for(CPU=2, DISK=2)
    tokens = [token for event in subscriber.of(BlockStored, "CPU") for token in event.token_ids]
    assert tokens == (answer.prompt + answer.tokens)[:512]


def test_a_busy_prefix_is_repeated_only_now_and_then(engine, monkeypatch):
    monkeypatch.setattr(events, "_REPEAT_SECONDS", 1e9)
    subscriber, tokens = Subscriber(rig := engine(**ON)), prompt(600)
    for _ in range(5):
        rig.add(tokens)
    rig.ask(tokens, cold=False)
    subscriber.wait_for(CPU=2, DISK=2)
    assert len(subscriber.of(BlockStored, "CPU")) == 2
    monkeypatch.setattr(events, "_REPEAT_SECONDS", 0)
    assert rig.ask(tokens, cold=False).sources == {"device": 576, "computed": 24}
    assert len(subscriber.of(BlockStored, "CPU")) == 4
    subscriber.wait_for(CPU=2, DISK=2)


def test_a_long_hit_is_announced_over_several_steps_and_head_first(engine, server, monkeypatch):
    monkeypatch.setattr(events, "_BLOCKS_PER_STEP", 2 * BLOCKS_IN_CHUNK)
    tokens = prompt(2049)
    engine().ask(tokens)
    server.wait_until_idle()
    subscriber = Subscriber(rig := engine(**ON))
    assert rig.ask(tokens).cached == 2048
    assert subscriber.chunks == {"CPU": 8, "DISK": 8}
    assert [t for event in subscriber.of(BlockStored, "CPU") for t in event.token_ids] == tokens[
        :-1
    ]
    assert max(sum(getattr(e, "medium", "") == "CPU" for e in s) for s in subscriber.steps) == 1


def test_all_is_withdrawn_with_the_server_and_comes_back_with_use(engine, own_server):
    server = own_server()
    subscriber, tokens = Subscriber(rig := engine(server=server, **ON)), prompt(600)
    rig.ask(tokens)
    subscriber.wait_for(CPU=2, DISK=2)
    server.kill()
    subscriber.wait_for()
    server.start().wait().wait_for_engines()
    server.wait_for(lambda status: status["tiers"]["disk"]["chunks"] == 2)
    rig.run_until(lambda: rig.ask([1], cold=False) and rig.tracker.session.usable)
    assert rig.ask(tokens, cold=False).sources == {"device": 576, "computed": 24}
    assert subscriber.chunks["DISK"] == 2


def test_a_paused_engine_does_not_step_for_events(engine):
    subscriber = Subscriber(rig := engine(**ON))
    rig.ask(prompt(600))
    subscriber.wait_for(CPU=2, DISK=2)
    rig.core.pause_scheduler(mode="keep", clear_cache=True)
    assert subscriber.chunks and not rig.scheduler.has_requests()
    rig.core.resume_scheduler()
    rig.drain()
    assert not subscriber.chunks


def test_a_chunk_is_gone_when_any_machine_has_lost_it(engine, server, own_server):
    second = own_server()
    rig = engine(sockets=[server.socket, second.socket], tensor_parallel_size=2, **ON)
    subscriber = Subscriber(rig)
    rig.ask(prompt(600))
    subscriber.wait_for(CPU=2, DISK=2)
    second.clear()
    subscriber.wait_for()


def test_what_is_to_be_written_back_stays_announced(engine, diskless):  # noqa: F811
    server = diskless()
    rig = engine(server=server, blocks=4 * DEVICE_CHUNKS + 1, **ON)
    subscriber, rig.rereads = Subscriber(rig), False
    for _ in range(12):
        rig.ask(prompt(2049), cold=False, cache_salt="salt")
    subscriber.wait_for(CPU=96)
    assert not subscriber.of(BlockRemoved, "CPU")
    assert server.status()["tiers"]["ram"]["chunks"] <= DEVICE_CHUNKS
    server.post("/clear", {"tenant": "salt"})
    subscriber.wait_for()


def test_with_events_off_or_no_full_attention_the_server_is_asked_nothing(
    engine, server, monkeypatch
):
    monkeypatch.delattr(events.Events, "used")
    for rig in (engine(), engine("sliding", **ON)):
        assert rig.ask(tokens := prompt(600)).cached == 0
        server.wait_until_idle()
        assert rig.ask(tokens).cached == 512
