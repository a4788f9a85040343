"""When a request is scheduled, and whether it loads or computes."""

from types import SimpleNamespace

import pytest

from kvtier.engine.scheduler import prefill_speed
from tests.vllm.rig import prompt
from tests.vllm.test_faults import explained
from tests.vllm.test_sharing import watch_loads

pytestmark = pytest.mark.usefixtures("no_hurry")


@pytest.mark.parametrize("length", [100, 256, 3000])
def test_a_request_with_nothing_to_load_is_scheduled_in_its_first_step(engine, length):
    rig = engine()
    rig.ask(prompt(10))
    rig.computed = 0
    rig.add(prompt(length))
    rig.step()
    assert rig.computed == min(length, 512)
    rig.drain()


def test_a_hit_begins_to_load_in_its_first_step(engine):
    rig, tokens = engine(), prompt(1100)
    rig.ask(tokens)
    loads = watch_loads(rig)
    rig.add(tokens)
    rig.step()
    assert loads == [1024]
    rig.drain()


def test_a_hit_grows_while_its_request_queues(engine):
    rig, other, tokens = engine(), engine(), prompt(2001)
    rig.ask(prompt(10))
    answer = rig.add(tokens)
    ticket = rig.tracker.requests[answer.id].ticket
    rig.tracker.session.pause_for_reply(rig.tracker.requests[answer.id])
    assert ticket.result.hit == 0
    other.ask(tokens)
    rig.drain()
    assert answer.cached == 1792


@pytest.mark.parametrize("bandwidth", ["176kB", "700kB"])  # an eighth and a half of prefill's
def test_a_slow_disk_is_not_waited_for_however_many_decode(
    engine, own_server, monkeypatch, bandwidth
):
    server, now = own_server("--disk-bandwidth", bandwidth), [0.0]
    monkeypatch.setattr(prefill_speed, "time", SimpleNamespace(monotonic=lambda: now[0]))
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "async_scheduling": False}
    rig = engine(server=server, speed=None, blocks=1024, **sizes)
    execute = rig.core.model_executor.execute_model

    def paced(step, **more):
        tokens, requests = step.total_num_scheduled_tokens, len(step.num_scheduled_tokens)
        now[0] += 0.01 + requests * 0.0002 + tokens / 22_000
        return execute(step, **more)

    rig.core.model_executor.execute_model = paced
    on_disk, in_ram = prompt(4000), prompt(2100)
    rig.ask(on_disk, 3)
    server.wait_until_idle()
    server.clear("ram")
    rig.ask(in_ram)
    assert rig.core.reset_prefix_cache()
    decoding = [rig.add(prompt(1), 100) for _ in range(200)]
    rig.run_until(lambda: len(decoding[-1].tokens) > 10)
    assert rig.tracker.speed.seconds_for(0, 22_000) == pytest.approx(1, rel=0.15)
    slow, fast = rig.add(on_disk), rig.add(in_ram)
    rig.run_until(lambda: rig.tracker.loads.under_way)
    assert len(rig.scheduler.running) >= 200
    rig.abort(*decoding)
    rig.drain()
    assert (slow.cached, fast.cached) == (0, 2048)
    assert explained(server, slow)["missed"]["cheaper to recompute"] == 3840


def test_a_queue_of_its_own_engines_reads_is_waited_out(engine, own_server):
    """The disk is faster than prefill, so each would queue longer with no cache."""
    server = own_server("--disk-bandwidth", "1MB")
    rig, prompts = engine(server=server, speed=4000), [prompt(1100) for _ in range(12)]
    for tokens in prompts:
        rig.ask(tokens)
    server.wait_until_idle()
    server.clear("ram")
    loads = watch_loads(rig)
    for tokens in prompts:
        rig.add(tokens)
    rig.drain()
    assert loads == [1024] * 12
