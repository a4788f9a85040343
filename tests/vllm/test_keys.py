"""Whatever changes KV must change its key, and nothing else should."""

import json
import shutil
import threading
import time

import pytest
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvtier.engine.identity import weights
from tests.vllm.rig import prompt, write_model, write_old_file

pytestmark = pytest.mark.fault(1)


def adapter(folder, content, number):
    folder.mkdir(exist_ok=True)
    write_old_file(folder / "adapter.bin", content)
    write_old_file(folder / "adapter_config.json", b"{}")
    return {"lora_request": LoRARequest("adapter", number, str(folder))}


def test_a_cache_salt_keeps_tenants_apart(engine):
    rig, tokens = engine(), prompt(600)
    hits = [rig.ask(tokens, cache_salt=salt).cached for salt in (None, "a", "b", "a", None)]
    assert hits == [0, 0, 0, 512, 512]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"dtype": "float16"}, "dtype"),
        ({"kv_cache_dtype": "fp8"}, "cache_dtype"),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, "model_config"),
        ({"prefix_caching_hash_algo": "sha256_cbor"}, "hash_algorithm"),
        ({"PYTHONHASHSEED": "7"}, "hash_seed"),
    ],
)
@pytest.mark.fault(12)
def test_another_namespace_misses_and_is_named(engine, server, monkeypatch, change, field):
    first, tokens = engine(), prompt(600)
    first.ask(tokens)
    assert first.ask(tokens).cached == 512
    if "PYTHONHASHSEED" in change:
        monkeypatch.setenv(*change.popitem())
    second = engine(**change)
    answer = second.ask(tokens)
    assert answer.cached == 0
    (trace,) = json.loads(server.call(f"/requests/{answer.id}"))["engines"]
    assert trace["missed"] == {"another namespace": 600} and field in trace["differing_fields"]
    engines = {each["name"]: each for each in server.status()["engines"]}
    assert field in engines[second.name]["differs_from"][first.name]


def test_weights_are_known_by_their_bytes_and_not_their_path(engine, tmp_path):
    model, tokens = write_model(tmp_path / "model", b"old"), prompt(600)
    engine(model=model).ask(tokens)
    moved = shutil.copytree(model, tmp_path / "moved")
    assert engine(model=write_model(model, b"new")).ask(tokens).cached == 0
    assert engine(model=moved).ask(tokens).cached == 512


def test_weights_written_while_the_engine_started_are_trusted_by_nobody_else(engine, tmp_path):
    model, tokens = write_model(tmp_path / "model"), prompt(600)
    (model / "model.bin").touch()
    rigs = [engine(model=model), engine(model=model)]
    assert [rig.ask(tokens).cached for rig in rigs * 2] == [0, 0, 512, 512]


def test_weights_id_overrides_the_files(engine, server):
    tokens = prompt(600)
    rigs = [engine(connector=server.connector(weights_id=name)) for name in "aba"]
    assert [rig.ask(tokens).cached for rig in rigs] == [0, 0, 512]


def test_an_adapter_is_known_by_its_bytes(engine, tmp_path, monkeypatch):
    rig, tokens = engine(enable_lora=True), prompt(600)
    monkeypatch.setattr(weights, "_process_started", time.time)  # as if the files had been there
    assert rig.ask(tokens).cached == 0
    assert [rig.ask(tokens, **adapter(tmp_path, b"old", n)).cached for n in (1, 2)] == [0, 512]
    reloaded = adapter(tmp_path, b"new", 3)
    assert [rig.ask(tokens, **reloaded).cached for _ in range(2)] == [0, 512]
    changed_in_place = adapter(tmp_path, b"old", 3)
    assert [rig.ask(tokens, **changed_in_place).cached for _ in range(2)] == [0, 0]
    assert rig.ask(tokens).cached == 512


def test_an_adapter_that_came_after_the_start_is_private_however_old_it_looks(engine, tmp_path):
    rig, tokens = engine(enable_lora=True), prompt(600)
    first, second = (adapter(tmp_path, b"old", number) for number in (1, 2))
    assert [rig.ask(tokens, **each).cached for each in (first, first, second)] == [0, 512, 0]


def test_an_adapter_that_cannot_be_read_in_time_is_not_waited_for(engine, server, tmp_path):
    rig = engine(enable_lora=True, connector=server.connector(timeout=0.2))
    hung = threading.Event()
    rig.side._adapters._reader.submit(hung.wait)
    tokens, lora = prompt(600), adapter(tmp_path, b"old", 1)
    try:
        assert [rig.ask(tokens, **lora).cached for _ in range(2)] == [0, 0]
    finally:
        hung.set()


@pytest.mark.parametrize(("hashed", "hits"), [(True, [0, 256, 1024]), (False, [0, 0, 0])])
def test_an_image_is_part_of_the_key_if_vllm_hashes_it(engine, hashed, hits):
    rig, tokens = engine(enable_prefix_caching=hashed), prompt(1100)
    rig.scheduler._try_schedule_encoder_inputs = lambda _, start, count, budget, **__: (
        ([], count, budget, [], [])  # the fake model has no encoder
    )

    def hit(image):
        feature = MultiModalFeatureSpec(None, "image", image, PlaceholderRange(300, 100))
        return rig.ask(tokens, mm_features=[feature]).cached

    assert [hit("cat"), hit("dog"), hit("cat")] == hits


def test_a_request_with_shifted_positions_neither_loads_nor_stores(engine):
    rig, tokens, shifted = engine(), prompt(600), {"mrope_position_delta": -5}
    assert [rig.ask(tokens, params=p).cached for p in (shifted, None, shifted)] == [0, 0, 0]


def test_prompt_logprobs_skip_the_cache(engine, server):
    rig, tokens = engine(), prompt(600)
    rig.ask(tokens)
    server.clear("ram")
    assert rig.ask(tokens, sampling={"prompt_logprobs": 1}).sources == {"computed": 600}
    assert server.status()["tiers"]["ram"]["chunks"] == 0
