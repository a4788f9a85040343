"""Faults of the GPU's copies, on vLLM's real scheduler."""

import pytest

from kvtier.tools.harness.processes import wait_until
from tests.vllm.rig import Rig, prompt

pytestmark = pytest.mark.fault(17)


def the_engine(server):
    (engine,) = server.status()["engines"]
    return engine


def test_with_no_exact_path_the_engine_serves_without_the_cache(engine, server, monkeypatch):
    monkeypatch.setattr(Rig, "fault", staticmethod(lambda batch: "wrong"))
    rig, tokens = engine(), prompt(600)
    rig.workers[0].gpu.batches.clear()
    assert [rig.ask(tokens).sources for _ in range(2)] == [{"computed": 600}] * 2
    assert not rig.workers[0].gpu.batches and not server.status()["tiers"]["ram"]["chunks"]
    wait_until(lambda: "plain: a load gave wrong bytes" in the_engine(server)["trouble"], "why")
    assert not the_engine(server)["ready"]


def test_a_setting_forces_the_path(engine, server):
    rig, tokens = engine(connector=server.connector(copy_path="plain")), prompt(600)
    assert [rig.ask(tokens).cached for _ in range(2)] == [0, 512]
    assert {batch.path for batch in rig.workers[0].gpu.batches} == {"plain"}


@pytest.mark.parametrize("kind", ["full", "hybrid"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("aborted", [False, True])
def test_nobody_gets_the_blocks_of_a_hung_load_until_it_ends(engine, server, kind, ranks, aborted):
    connector = server.connector(timeout=2, copy_path="batch")
    rig = engine(
        kind, connector=connector, tensor_parallel_size=ranks, blocks=64, max_model_len=1200
    )
    tokens, gpu = prompt(600), rig.workers[-1].gpu
    rig.ask(tokens)
    assert rig.core.reset_prefix_cache()
    gpu.fault = lambda batch: "hang" if batch.to_device else None
    answer = rig.add(tokens, 3)
    rig.run_until(gpu.hanging.is_set)
    table = rig.scheduler.kv_cache_manager.get_block_ids(answer.id)
    at_risk = {block for blocks in table for block in blocks} - {0}
    if aborted:
        rig.abort(answer)
    others, used = [], set()

    def all_have_ended():
        for request in rig.scheduler.running:
            for blocks in rig.scheduler.kv_cache_manager.get_block_ids(request.request_id):
                used.update(blocks)
        return not rig.scheduler.has_requests()

    rig.run_until(all_have_ended)
    others += [rig.add(prompt(900), 3) for _ in range(6)]  # they go through every free block
    rig.run_until(all_have_ended)
    assert len(used) > 40 and not used & at_risk
    assert all(len(each.tokens) == 3 for each in others + [answer] * (not aborted))
    assert answer.cached == 0 and "hung" in the_engine(server)["trouble"]

    last = rig.add(prompt(900), 30)
    rig.run_until(lambda: last.tokens)
    gpu.released.set()
    wait_until(lambda: the_engine(server)["ready"], "the lane to come back")
    assert rig.ask(tokens).cached == 512  # and every block is free again
