"""KV is shared under the name of the weights that an engine has now."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from kvtier.tools.harness.processes import together
from tests.e2e.forked import ForkedEngine
from tests.support.serving import (
    TINY_FLAGS,
    TINY_SPEED,
    ask,
    post,
    prompt,
    recomputed,
    settle,
    sources,
    tiny_model,
)


def scale_one_weight(model, factor):
    """A linear one, which the CPU's kernels keep packed where kvtier cannot read it."""
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= factor
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def reload(engine, **arguments):
    post(f"{engine.url}/collective_rpc", {"method": "reload_weights", "kwargs": arguments})


def switch(engine, model):
    reload(engine, weights_path=str(model))
    engine.reset_device_cache()


@pytest.fixture(scope="module")
def engines(server, folder):
    """The second has other weights, and keeps them."""
    old = tiny_model(folder / "old")
    new = scale_one_weight(tiny_model(folder / "new"), 2)
    connector = server.connector(prefill_speed=TINY_SPEED)
    engines = [
        ForkedEngine(model, *TINY_FLAGS, connector=connector, log=folder / f"{model.name}.log")
        for model in (old, new)
    ]
    with together(*engines):
        server.wait_for_engines(2)
        yield engines
    assert not any("cannot read the weights" in each.log.read_text() for each in engines)


@pytest.fixture
def engine(engines):
    yield engines[0]
    switch(engines[0], engines[0].model)


@pytest.fixture
def other(engines):
    return engines[1]


def miss(server, engine, tokens):
    reply = ask(engine, tokens)
    assert reply.cached == 0
    settle(server, engine)
    return reply


def check_hit(server, engine, tokens, expected):
    warm = ask(engine, tokens)
    assert sources(server, warm) == {"ram": 512, "computed": 8}
    assert warm.agrees_with(expected)
    settle(server, engine)


@pytest.mark.parametrize(
    ("stop", "go"),
    [("/sleep?level=1", "/wake_up"), ("/sleep?level=2", "/wake_up"), ("/pause", "/resume")],
)
def test_the_same_weights_keep_their_hits(server, engine, stop, go):
    tokens = prompt()
    cold = miss(server, engine, tokens)
    engine.call(stop, "POST")
    engine.call(go, "POST")
    check_hit(server, engine, tokens, cold)


def test_reloaded_weights_share_with_an_engine_that_started_on_them(server, engine, other):
    tokens, theirs = prompt(), prompt()
    old = miss(server, engine, tokens)
    their_reply = miss(server, other, theirs)

    switch(engine, other.model)
    new = miss(server, engine, tokens)
    assert not new.agrees_with(old) and new.agrees_with(recomputed(other, tokens))
    check_hit(server, engine, tokens, new)
    check_hit(server, other, tokens, new)
    check_hit(server, engine, theirs, their_reply)

    switch(engine, engine.model)
    check_hit(server, engine, tokens, old)


def test_old_kv_on_the_device_is_not_stored_for_new_weights(server, engine, other):
    """vLLM goes on using its own cache after a reload, until that is reset."""
    tokens = prompt()
    ask(engine, tokens)
    reload(engine, weights_path=other.model)
    tokens += prompt(300)
    assert ask(engine, tokens).cached == 512
    settle(server, engine)
    assert miss(server, engine, tokens).agrees_with(recomputed(other, tokens))


def test_files_that_were_overwritten_in_place(server, engine, folder):
    tokens = prompt()
    old = miss(server, engine, tokens)
    model = shutil.copytree(engine.model, folder / "rewritten")
    switch(engine, model)
    check_hit(server, engine, tokens, old)

    scale_one_weight(model, 3)
    engine.call("/sleep?level=2", "POST")
    reload(engine)
    engine.call("/wake_up", "POST")
    new = miss(server, engine, tokens)
    assert not new.agrees_with(old)
    check_hit(server, engine, tokens, new)


def test_an_external_reset_starts_a_cold_cache(server, engine):
    tokens = prompt()
    cold = miss(server, engine, tokens)
    engine.reset_device_cache(connector_too=True)
    miss(server, engine, tokens)
    check_hit(server, engine, tokens, cold)
