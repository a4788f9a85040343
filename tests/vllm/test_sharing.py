"""Requests with a common prefix share one read, one load and one copy on the device."""

import pytest

from tests.vllm.rig import prompt
from tests.vllm.test_faults import explained, flip_a_byte

pytestmark = [pytest.mark.fault(23), pytest.mark.usefixtures("no_hurry")]

KINDS = {"full": {}, "hybrid": {}, "recurrent": {"block_size": 256}}


def watch_loads(rig):
    """The tokens of each load from now on, on an empty device."""
    rig.drain()
    assert rig.core.reset_prefix_cache()
    rig.computed = rig.most_blocks = 0
    loads, order = [], rig.side.order_load

    def order_load(request, blocks):
        plan = rig.tracker.requests[request.request_id].load.plan
        loads.append(plan.end - plan.start)
        order(request, blocks)

    rig.side.order_load = order_load
    return loads


def fan_out(rig, prompts, max_tokens=8):
    answers = [rig.add(tokens, max_tokens) for tokens in prompts]
    rig.drain()
    assert all(len(answer.tokens) == max_tokens for answer in answers)
    return answers


def bytes_read(server):
    return server.metrics().total("kvtier_tier_read_bytes_total")


@pytest.mark.parametrize("kind", KINDS)
def test_what_lies_beyond_a_shared_hit_is_computed_once(engine, plain_engine, kind):
    rig, plain = engine(kind, **KINDS[kind]), plain_engine(kind, **KINDS[kind])
    tokens = prompt(1314)
    rig.ask(tokens[:257])
    loads = watch_loads(rig)
    for each in (rig, plain):
        fan_out(each, [tokens] * 4)
    assert loads == [256]
    assert rig.computed == plain.computed - 256


@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("length", [2048, 2100])
@pytest.mark.parametrize("own_tokens", [0, 300])
def test_branches_share_one_read_one_load_and_one_copy(
    engine, plain_engine, server, tier, length, own_tokens
):
    rig, plain, trunk = engine(max_num_seqs=32), plain_engine(max_num_seqs=32), prompt(length)
    rig.ask(trunk)
    server.wait_until_idle()
    if tier == "disk":
        server.clear("ram")
    loads, before = watch_loads(rig), bytes_read(server)
    prompts = [trunk + prompt(own_tokens) for _ in range(32)]
    for each in (rig, plain):
        fan_out(each, prompts, 24)
    (loaded,) = loads
    assert loaded >= 2047 and rig.computed == plain.computed - loaded
    assert rig.most_blocks <= plain.most_blocks + 32  # stores hold a block or so for longer
    size = server.status()["engines"][0]["chunk_bytes"]
    assert bytes_read(server) - before == (8 * size if tier == "disk" else 0)


@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_branches_share_a_load_with_its_windows_and_state(engine, kind):
    rig, trunk = engine(kind, blocks=512, **KINDS[kind]), prompt(1100)
    rig.ask(trunk)
    loads = watch_loads(rig)
    fan_out(rig, [trunk + prompt(400) for _ in range(8)])
    assert loads == [1024]


def test_branches_with_histories_of_their_own_load_only_those(engine):
    rig, trunk = engine(), prompt(1024)
    prompts = [trunk + prompt(300) for _ in range(6)]
    fan_out(rig, prompts)
    loads = watch_loads(rig)
    fan_out(rig, prompts, 1)
    assert loads == [1280] + [256] * 5 and rig.computed == 6 * 44


def test_with_windows_the_first_load_stops_at_the_fork(engine, server):
    rig, trunk = engine("hybrid", blocks=512), prompt(1024)
    prompts = [trunk + prompt(300) for _ in range(6)]
    fan_out(rig, prompts)
    loads = watch_loads(rig)
    first, *_ = fan_out(rig, prompts, 1)
    assert loads == [1024] + [256] * 5
    assert explained(server, first)["missed"]["cheaper to recompute"] == 256


def test_a_fork_without_saved_state_is_passed(engine):
    rig = engine("recurrent", block_size=256, max_num_batched_tokens=2048)
    trunk = prompt(1024)
    prompts = [trunk + prompt(600) for _ in range(3)]
    rig.ask(prompts[0])
    loads = watch_loads(rig)
    fan_out(rig, prompts, 1)
    assert loads[0] == 1536


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_another_takes_over_from_a_leader_that_is_aborted(engine, own_server, kind):
    server = own_server("--disk-bandwidth", "400kB")
    rig, tokens = engine(kind, server=server), prompt(1100)
    rig.ask(tokens)
    server.wait_until_idle()
    server.clear("ram")
    loads = watch_loads(rig)
    leader, *others = [rig.add(tokens, 3) for _ in range(4)]
    rig.run_until(lambda: rig.tracker.loads.under_way)
    rig.abort(leader)
    rig.drain()
    assert [len(answer.tokens) for answer in others] == [3] * 3
    assert loads == [1024] * 2 and rig.computed == 76 + 12 * 2 + 2 * 3
    assert rig.most_blocks < (32 if kind == "full" else 48)
    assert not rig.tracker.loads.leaders._by_request


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_what_a_leader_fails_to_load_is_computed_once(engine, plain_engine, server, kind):
    rig, plain, tokens = engine(kind), plain_engine(kind), prompt(1100)
    rig.ask(tokens)
    for path in server.files()[2:]:
        flip_a_byte(path)
    server.clear("ram")
    loads = watch_loads(rig)
    for each in (rig, plain):
        fan_out(each, [tokens] * 4)
    assert len(loads) <= 1 and rig.computed <= plain.computed


def test_preempted_samples_still_share_one_copy(engine, plain_engine):
    sizes = {"blocks": 30, "max_model_len": 1500}
    rig, plain, trunk = engine(**sizes), plain_engine(**sizes), prompt(1024)
    rig.ask([*trunk, 1])
    loads, prompts = watch_loads(rig), [trunk + prompt(5) for _ in range(4)]
    for each in (rig, plain):
        answers = [each.add(tokens, 300) for tokens in prompts]
        requests = [each.scheduler.requests[answer.id] for answer in answers]
        each.drain()
        assert any(request.num_preemptions for request in requests)
    assert loads[0] == 1024 and all(tokens <= 256 for tokens in loads[1:])
    assert rig.computed < plain.computed


def test_without_a_device_cache_nobody_waits_for_another(engine):
    rig, tokens = engine(enable_prefix_caching=False), prompt(1100)
    rig.ask(tokens)
    answers = [rig.add(tokens) for _ in range(3)]
    rig.step()
    assert all(rig.tracker.requests[each.id].load.plan for each in answers)
    rig.drain()


@pytest.mark.parametrize("speed", [4000, None])
def test_a_short_common_opening_is_not_worth_waiting_for_a_long_read(engine, own_server, speed):
    server = own_server("--disk-bandwidth", "200kB")
    long = prompt(4000)
    engine(server=server).ask(long)
    server.wait_until_idle()
    server.clear("ram")
    rig = engine(server=server, speed=speed)
    # Deep tokens are slow, so the long read is worth its wait.
    rig.tracker.speed.seconds_for = lambda start, end: (end**2 - start**2) / 1e6
    first = rig.add(long)
    rig.run_until(lambda: rig.tracker.loads.under_way)
    short = rig.add(long[:256] + prompt(20))
    rig.run_until(lambda: short.tokens)
    assert rig.tracker.loads.under_way == {first.id}
    rig.drain()
    assert first.cached == 3840


def test_samples_of_a_hand_off_share_its_whole_chunks(engine):
    prefiller, decoder, tokens = (
        engine(role="kv_producer"),
        engine(role="kv_consumer"),
        prompt(1100),
    )
    params = prefiller.ask(tokens, params={"do_remote_decode": True}).params
    loads = watch_loads(decoder)
    answers = [decoder.add(tokens, 2, params=params) for _ in range(4)]
    decoder.drain()
    assert all(len(answer.tokens) == 2 for answer in answers)
    assert loads[0] == 1099 and all(tokens < 256 for tokens in loads[1:])


@pytest.mark.parametrize(
    ("kind", "length"), [("full", 1024), ("hybrid", 1024), ("recurrent", 1100)]
)
def test_what_the_device_cannot_share_is_loaded_by_all_at_once(engine, kind, length):
    prefiller = engine(kind, role="kv_producer", **KINDS[kind])
    decoder, tokens = engine(kind, role="kv_consumer", **KINDS[kind]), prompt(length)
    params = prefiller.ask(tokens, params={"do_remote_decode": True}).params
    rounds, take_new = [], decoder.tracker.loads.take_new
    decoder.tracker.loads.take_new = lambda: rounds.append(take_new()) or rounds[-1]
    for _ in range(6):
        decoder.add(tokens, 2, params=params)
    decoder.drain()
    assert [len(loads) for loads in rounds if loads] in ([1, 5], [1])


def test_a_block_that_a_draft_model_drops_from_a_hit_is_not_loaded_again(engine, model):
    speculation = {"method": "eagle", "model": str(model), "num_speculative_tokens": 2}
    rig = engine("draft", speculative_config=speculation, async_scheduling=False)
    tokens = prompt(1030)
    rig.ask(tokens)
    loads = watch_loads(rig)
    fan_out(rig, [tokens] * 8)
    assert loads == [1024]
