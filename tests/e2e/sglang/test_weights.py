"""KV is shared under the name of the weights that an engine has now."""

import os
import pickle
import shutil
from base64 import b64encode

import pytest
from safetensors.torch import load_file

from kvtier.tools.harness.processes import together
from tests.e2e.sglang.engines import ForkedSglang, ask, check_hit, control, miss, recomputed
from tests.e2e.test_weights import scale_one_weight
from tests.support.servers import frozen
from tests.support.serving import prompt, settle, tiny_model

# Half of it is the second rank's alone.
WEIGHT = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def engines(server, folder):
    """The second has other weights, and keeps them."""
    old, new = tiny_model(folder / "old"), scale_one_weight(tiny_model(folder / "new"), 2)
    flags = ("--tp-size", "2")
    engines = [ForkedSglang(m, server, *flags, log=folder / f"{m.name}.log") for m in (old, new)]
    with together(*engines):
        yield engines
    assert not any("cannot read the weights" in each.log.read_text() for each in engines)


@pytest.fixture
def engine(engines):
    yield engines[0]
    engines[0].reset_device_cache()
    reload(engines[0], engines[0].model)


@pytest.fixture
def other(engines):
    return engines[1]


def reload(engine, model, **options):
    assert control(engine, "update_weights_from_disk", model_path=str(model), **options)["success"]


def test_reloaded_weights_share_with_an_engine_that_started_on_them(server, engine, other):
    tokens = prompt()
    old = miss(server, engine, tokens)
    reload(engine, other.model)
    new = miss(server, engine, tokens)
    assert not new.agrees_with(old)
    check_hit(server, other, tokens, recomputed(other, tokens))
    check_hit(server, engine, tokens, new)
    reload(engine, engine.model)
    check_hit(server, engine, tokens, old)


def test_old_kv_that_is_not_flushed_is_not_stored_for_new_weights(server, engine, other):
    tokens = prompt()
    ask(engine, tokens)
    reload(engine, other.model, flush_cache=False)
    tokens += prompt(300)
    assert ask(engine, tokens).cached == 512
    settle(server, engine)
    assert miss(server, engine, tokens).agrees_with(recomputed(other, tokens))


def test_an_update_just_after_a_reply_waits_for_its_store(server, engine, other):
    with frozen(server):
        ask(engine, prompt(30), max_tokens=240)
        reload(engine, other.model)
    server.wait_for_engines(2)


def test_files_that_were_overwritten_in_place(server, engine, folder):
    tokens, model = prompt(), shutil.copytree(engine.model, folder / "rewritten")
    old = miss(server, engine, tokens)
    reload(engine, model)
    check_hit(server, engine, tokens, old)
    reload(engine, scale_one_weight(model, 3))
    assert not miss(server, engine, tokens).agrees_with(old)


def test_a_tensor_that_changes_on_the_second_rank_alone(server, engine):
    tokens = prompt()
    old = miss(server, engine, tokens)
    weight = load_file(os.path.join(engine.model, "model.safetensors"))[WEIGHT]
    weight[64:] *= 2
    control(engine, "begin_weight_update")
    tensors = [b64encode(pickle.dumps([(WEIGHT, weight)])).decode()] * 2
    control(engine, "update_weights_from_tensor", serialized_named_tensors=tensors)
    control(engine, "end_weight_update")
    new = miss(server, engine, tokens)
    assert not new.agrees_with(old)
    check_hit(server, engine, tokens, new)


def test_the_same_weights_keep_their_hits_through_sleep(server, engine):
    tokens = prompt()
    cold = miss(server, engine, tokens)
    control(engine, "release_memory_occupation")
    control(engine, "resume_memory_occupation")
    check_hit(server, engine, tokens, cold)
