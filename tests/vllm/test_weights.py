"""KV outlives sleep and pauses, and never the weights that computed it."""

import pytest
from vllm.config import WeightTransferConfig

from kvtier.vllm.scheduler import weights
from tests.vllm.rig import Worker, prompt, write_model

pytestmark = pytest.mark.fault(1)


def sleep(level):
    return lambda core: core.sleep(level), lambda core: core.wake_up()


def pause(clear_cache):
    return lambda core: core.pause_scheduler("keep", clear_cache), lambda c: c.resume_scheduler()


def nothing(core):
    pass


RESTS = {
    "sleep 1": sleep(1),
    "sleep 2": sleep(2),
    "pause": pause(True),
    "pause, keeping the device's cache": pause(False),
    "a call to the workers": (nothing, lambda core: core.collective_rpc("anything")),
}


def update(rig, content):
    rig.core.collective_rpc(lambda worker: setattr(rig, "weights", content))


def hits(tokens, *rigs):
    return [rig.ask(tokens).cached for rig in rigs]


@pytest.mark.parametrize("rest", RESTS)
def test_the_same_weights_keep_their_kv_and_go_on_sharing(engine, rest):
    rig, other, before, after = engine(), engine(), prompt(600), prompt(600)
    rig.ask(before)
    for step in RESTS[rest]:
        step(rig.core)
    assert hits(before, rig) + hits(after, rig, other) == [512, 0, 512]


@pytest.mark.parametrize("rest", RESTS)
def test_new_weights_share_among_themselves(engine, rest):
    first, second, unchanged, tokens = engine(), engine(), engine(), prompt(600)
    first.ask(tokens)
    assert first.core.reset_prefix_cache()
    begin, end = RESTS[rest]
    for rig in (first, second):
        begin(rig.core)
        rig.weights = b"firsT"  # written behind vLLM's back
        end(rig.core)
    answers = [rig.ask(tokens, cold=False) for rig in (first, second, unchanged)]
    assert [answer.cached for answer in answers] == [0, 512, 512]


def test_a_reset_of_the_device_alone_shows_new_weights(engine):
    rig, tokens = engine(weight_transfer_config=WeightTransferConfig()), prompt(600)
    assert hits(tokens, engine(), rig) == [0, 512]
    rig.weights = b"updated"
    assert hits(tokens, rig, rig) == [0, 512]


def test_weights_that_come_back_find_their_kv(engine):
    rig, tokens = engine(), prompt(600)
    rig.ask(tokens)
    update(rig, b"updated")
    assert hits(tokens, rig) == [0]
    update(rig, b"first")
    assert hits(tokens, rig) == [512]


@pytest.mark.parametrize(("content", "hit"), [(b"other", 512), (b"part", 0)])
def test_whole_files_share_with_an_engine_that_started_on_them(engine, tmp_path, content, hit):
    folder, rig, tokens = write_model(tmp_path / "new", content), engine(), prompt(600)
    assert hits(tokens, rig, engine(model=folder)) == [0, 0]
    rig.core.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    assert hits(tokens, rig) == [hit]


def test_old_kv_that_stays_on_the_device_reaches_no_other_engine(engine):
    careless, careful, tokens = engine(), engine(), prompt(1100)
    careless.ask(tokens[:600])
    for rig in (careless, careful):
        update(rig, b"updated")
    careless.add(tokens, 20)
    careless.run_until(lambda: not careless.scheduler.has_requests())
    careless.workers[0].gpu.synchronize()
    assert careless.wrong  # vLLM itself has served the old blocks
    careless.wrong.clear()
    assert hits(tokens, careful, careless) == [0, 1024]


def test_a_request_that_runs_through_an_update_stores_no_more(engine):
    rig, other, tokens = engine(enable_prefix_caching=False), engine(), prompt(300)
    answer = rig.add(tokens, 600)
    rig.run_until(lambda: answer.tokens)
    for each in (rig, other):
        update(each, b"updated")
    rig.run_until(lambda: not rig.scheduler.has_requests())
    assert hits(tokens + answer.tokens, other) == [0]


def test_a_reset_that_is_asked_for_starts_cold_unless_the_weights_are_new(engine):
    rig, other, tokens = engine(), engine(), prompt(600)
    rig.ask(tokens)
    assert rig.core.reset_prefix_cache(reset_connector=True)
    assert hits(tokens, rig, rig, other) == [0, 512, 512]
    for each in (rig, other):
        update(each, b"updated")
        assert each.core.reset_prefix_cache(reset_connector=True)
    assert hits(tokens, rig, other) == [0, 512]


@pytest.mark.parametrize("rest", RESTS)
def test_a_reset_that_is_asked_for_during_a_rest_counts_too(engine, rest):
    rig, other, tokens = engine(), engine(), prompt(600)
    rig.ask(tokens)
    begin, end = RESTS[rest]
    begin(rig.core)
    assert rig.core.reset_prefix_cache(reset_connector=True)
    end(rig.core)
    assert hits(tokens, rig) == [0]
    for each in (rig, other):
        begin(each.core)
        update(each, b"updated")
        assert each.core.reset_prefix_cache(reset_connector=True)
        end(each.core)
    assert hits(tokens, rig, other) == [0, 512]


def test_a_request_that_is_computed_anew_after_an_update_stores_under_its_name(engine, server):
    rig, other, tokens = engine(async_scheduling=False), engine(), prompt(600)
    rig.ask(tokens)  # so that no store holds blocks at the pause
    server.wait_until_idle()
    answer = rig.add(tokens, 600)
    rig.run_until(lambda: len(answer.tokens) > 20)
    rig.workers[0].gpu.synchronize()
    rig.core.pause_scheduler("keep", True)
    for each in (rig, other):
        update(each, b"updated")
    rig.core.resume_scheduler()
    rig.drain()
    assert hits(tokens + answer.tokens, other) == [1024]


@pytest.mark.parametrize("rest", RESTS)
def test_weights_that_cannot_be_read_are_taken_to_have_changed(engine, monkeypatch, rest):
    monkeypatch.delattr(Worker, "get_model")
    rig, other, tokens = engine(), engine(), prompt(600)
    assert hits(tokens, rig, rig) == [0, 512]
    begin, end = RESTS[rest]
    begin(rig.core)
    rig.weights = b"updated"
    end(rig.core)
    assert hits(tokens, rig, rig, other) == [0, 512, 512]


def test_experts_out_of_sight_are_taken_to_have_changed_by_a_call(engine, monkeypatch):
    monkeypatch.setattr(weights.VllmWeightWatch, "_has_experts_elsewhere", True)
    rig, tokens = engine(), prompt(600)
    rig.ask(tokens)
    rig.core.sleep(1)
    rig.core.wake_up()
    assert hits(tokens, rig) == [512]
    rig.core.collective_rpc("anything")
    assert hits(tokens, rig) == [0]


def test_a_part_that_comes_back_says_nothing_of_the_experts_out_of_sight(engine, monkeypatch):
    monkeypatch.setattr(weights.VllmWeightWatch, "_has_experts_elsewhere", True)
    rigs, tokens = (engine(), engine()), prompt(600)
    for content in (b"updated", b"first"):
        assert hits(tokens, *rigs) == [0, 512]
        for rig in rigs:
            update(rig, content)
    assert hits(tokens, *rigs) == [0, 512]


def test_health_checks_read_no_weights(engine, monkeypatch):
    rig, reads = engine(), []
    monkeypatch.setattr(weights, "checksum_of", reads.append)
    rig.core.collective_rpc("has_incomplete_weight_update")
    rig.ask(prompt(600), cold=False)
    assert not reads
