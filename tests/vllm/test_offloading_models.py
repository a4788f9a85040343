"""The caches that `kvtier simulate` calls vLLM's hold the same blocks as vLLM's own."""

import itertools

import pytest
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

from kvtier.tools.simulate.offloading import MODELS, THRESHOLDS
from tests.core import traffic

# The models follow vLLM 0.35. tests/test_newest_vllm.py runs them there, and fails without them.
__test__ = hasattr(base, "StoreTrigger")
BLOCK_TOKENS = 48
TRACKED = 700


def serve(manager, hashes):
    """One request from start to end. Tells which of its blocks were cached."""
    context, keys = base.ReqContext("request"), [base.make_offload_key(h, 0) for h in hashes]
    for depth, key in enumerate(keys, start=1):
        context.set_offload_key_position(key, depth * BLOCK_TOKENS)
    manager.on_new_request(context)
    cached = [manager.lookup(key, context) is base.LookupResult.HIT for key in keys]
    prefix = list(itertools.compress(keys, itertools.takewhile(bool, cached)))
    manager.prepare_load(prefix, context)
    manager.complete_load(prefix, context)
    trigger = base.StoreTrigger.ON_COMPUTE
    store = manager.prepare_store(keys, context, trigger=trigger)
    manager.complete_store(store.keys_to_store, context, trigger=trigger)
    manager.on_request_finished(context)
    return cached


@pytest.mark.parametrize("policy", MODELS)
@pytest.mark.parametrize("threshold", THRESHOLDS)
@pytest.mark.parametrize("blocks", [10, 100, 400])
def test_a_model_hits_block_for_block_as_vllm_does(policy, threshold, blocks):
    manager = CPUOffloadingManager(
        blocks, cache_policy=policy, store_threshold=threshold, max_tracker_size=TRACKED
    )
    model = MODELS[policy](blocks * BLOCK_TOKENS + 7, threshold, TRACKED)
    hits = 0
    for request in traffic.scan(500) + traffic.agents(200, "stop") + traffic.zipf(200):
        cached = serve(manager, request.keys)
        assert model.serve(request.keys, BLOCK_TOKENS) == cached
        hits += sum(cached)
    assert hits
