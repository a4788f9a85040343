"""What vLLM's log, metrics and events are told."""

from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored

from kvtier.vllm import KVTierConnector
from tests.vllm.rig import prompt


def test_the_log_line_keeps_hand_off_apart_from_reuse():
    stats = KVTierConnector.build_kv_connector_stats({"handoff": 700, "ram": 100})
    stats.aggregate(KVTierConnector.build_kv_connector_stats({"ram": 100, "computed": 100}))
    line = stats.reduce()
    assert (line["kvtier_reuse"], line["handoff"], line["ram"]) == ("20.0%", 700, 200)


def test_events_name_the_blocks_that_the_device_named(engine, server):
    rig = engine(kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"))
    events, tokens = [], prompt(600)
    rig.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)

    def of(kind, medium):
        return [event for event in events if isinstance(event, kind) and event.medium == medium]

    def hashes(kind, medium):
        return [each for event in of(kind, medium) for each in event.block_hashes]

    rig.ask(tokens)
    assert hashes(BlockStored, "CPU") == hashes(BlockStored, "GPU")[:8]
    first, second = of(BlockStored, "CPU")
    assert (first.parent_block_hash, second.parent_block_hash) == (None, first.block_hashes[-1])
    assert first.token_ids + second.token_ids == tokens[:512]
    server.clear("ram")
    rig.ask(prompt(10))
    assert not of(BlockRemoved, "CPU")  # the disk still has them
    server.clear()
    rig.ask(prompt(10), 5)
    assert sorted(hashes(BlockRemoved, "CPU")) == sorted(hashes(BlockStored, "CPU"))


def test_time_spent_idle_for_kv_is_reported(engine, own_server):
    server = own_server("--disk-bandwidth", "200kB")
    rig, tokens = engine(server=server), prompt(1100)
    rig.ask(tokens)
    server.clear("ram")
    before = server.metrics().total("kvtier_engine_stall_seconds_total")
    assert rig.ask(tokens).cached == 1024
    server.wait_until_idle()
    assert server.metrics().total("kvtier_engine_stall_seconds_total") > before
