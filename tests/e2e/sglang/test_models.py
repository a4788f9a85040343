"""Kinds of model and ways to run them, and those that are refused."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from kvtier.tools.harness.processes import together
from tests.e2e.models import DEEPSEEK, GEMMA, QWEN
from tests.e2e.sglang.engines import (
    ForkedSglang,
    ask,
    check_hit,
    check_restores,
    control,
    miss,
    recomputed,
)
from tests.support.servers import files, until
from tests.support.serving import prompt, settle, sources, stories, tiny_model

YARN = {"rope_type": "yarn", "type": "yarn", "factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
NO_BUFFER = ("--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule")
NO_BUFFER += ("--page-size", "1")  # all that SGLang has for recurrent state on a CPU
LORA = ("--enable-lora", "--lora-backend", "torch_native", "--lora-paths")
MLA = DEEPSEEK | {"moe_layer_freq": 1, "rope_scaling": YARN}
# Has the doctor's sizes logged, to set them against the real ones.
SIZES = """
import sys
from kvtier.sglang import dry_run
described = dry_run.describe({words!r})
print("sizes:", [size // group.block_tokens for group, size in described.groups], flush=True)
"""


def ram_used(server):
    return server.status()["tiers"]["ram"]["used_bytes"]


@pytest.mark.parametrize(
    ("model", "ranks", "sizes"),
    [
        ({}, 2, [2048]),
        (MLA, 1, [4608]),
        (MLA, 2, [4608]),
        (GEMMA, 1, [1024, 1024]),
        (GEMMA, 2, [1024, 1024]),
    ],
    ids=["dense on 2", "MLA", "MLA on 2", "windows", "windows on 2"],
)
def test_restores_and_stores_what_the_doctor_says(server, serve, model, ranks, sizes):
    engine = serve(model, "--tp-size", str(ranks))
    engine.patch = SIZES.format(words=engine.command[3:])
    with engine:
        miss(server, engine, prompt())
        assert ram_used(server) == 512 * sum(sizes)
        check_restores(server, engine)
    log = engine.log.read_text()
    assert f"sizes: {sizes}" in log and "the weights have changed" not in log


def test_windows_are_kept_at_the_ends_of_prompts_and_answers_and_at_forks(server, serve):
    with serve(GEMMA, "--disable-overlap-schedule") as engine:
        tokens = prompt(900)
        first = miss(server, engine, tokens, max_tokens=140)
        check_hit(server, engine, tokens, recomputed(engine, tokens), hit=896)
        turn = tokens + first.tokens + prompt(10)
        check_hit(server, engine, turn, recomputed(engine, turn), hit=1024)

        branches = [tokens[:460] + prompt(200) for _ in range(3)]
        parted = miss(server, engine, branches[0])
        assert stories(server, parted)[-1]["missed"]["no checkpoint"] == 448
        ask(engine, tokens[:460] + prompt(400))
        ask(engine, branches[1])  # SGLang stops where its tree shows the fork
        expected = recomputed(engine, branches[2])
        settle(server, engine)
        check_hit(server, engine, branches[2], expected, hit=448)


@pytest.mark.parametrize("flags", [("--page-size", "16"), ("--page-size", "128")])
def test_other_pages(server, serve, flags):
    with serve({}, *flags) as engine:
        check_restores(server, engine)


def test_data_parallel_ranks_share(server, serve):
    with serve({}, "--dp-size", "2") as engine:
        tokens = prompt()
        cold = miss(server, engine, tokens, routed_dp_rank=0)
        warm = check_hit(server, engine, tokens, cold, routed_dp_rank=1)
        assert stories(server, warm)[-1]["engine"] != stories(server, cold)[-1]["engine"]


def test_what_changes_kv_shares_none(server, folder):
    model, tokens = tiny_model(folder / "llama"), prompt()
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})
    with ForkedSglang(model, server, log=folder / "first.log") as engine:
        cold = miss(server, engine, tokens)
    others = {
        "weights": (tiny_model(folder / "other", seed=1),),
        "dtype": (model, "--dtype", "bfloat16"),
        "model_config": (model, "--json-model-override-args", rope),
        "tensor_parallel_size": (model, "--tp-size", "2"),
    }
    for field, (path, *flags) in others.items():
        with ForkedSglang(path, server, *flags, log=folder / f"{field}.log") as engine:
            assert field in stories(server, miss(server, engine, tokens))[-1]["differing_fields"]
    copy = shutil.copytree(model, folder / "copy")
    with ForkedSglang(copy, server, "--context-length", "1024", log=folder / "copy.log") as engine:
        check_hit(server, engine, tokens, cold)


def adapter(folder, seed):
    folder.mkdir()
    generator, weights = torch.Generator().manual_seed(seed), {}
    for layer in range(2):
        for part in "qkv":
            name = f"base_model.model.model.layers.{layer}.self_attn.{part}_proj"
            weights[f"{name}.lora_A.weight"] = torch.randn(8, 128, generator=generator) / 10
            weights[f"{name}.lora_B.weight"] = torch.randn(128, 8, generator=generator) / 10
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8}
    config["target_modules"] = ["q_proj", "k_proj", "v_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def test_adapters_are_known_by_their_bytes(server, serve, folder):
    one, two = adapter(folder / "one", 1), adapter(folder / "two", 2)
    with serve({}, *LORA, f"tuned={one}") as engine:
        tokens = prompt()
        base, first = miss(server, engine, tokens), miss(server, engine, tokens, lora_path="tuned")
        assert not first.agrees_with(base)
        control(engine, "unload_lora_adapter", lora_name="tuned")
        control(engine, "load_lora_adapter", lora_name="tuned", lora_path=two)
        control(engine, "load_lora_adapter", lora_name="again", lora_path=one)
        second = miss(server, engine, tokens, lora_path="tuned")
        assert not second.agrees_with(first)
        check_hit(server, engine, tokens, second, lora_path="tuned")
        check_hit(server, engine, tokens, first, lora_path="again")
        check_hit(server, engine, tokens, base)


def test_an_adapter_that_is_replaced_before_its_first_request(server, serve, folder):
    link, later = folder / "current", adapter(folder / "later", 2)
    link.symlink_to(adapter(folder / "earlier", 1))
    with serve({}, *LORA, f"old={link}") as engine:
        link.unlink()
        link.symlink_to(later)
        control(engine, "load_lora_adapter", lora_name="new", lora_path=later)
        tokens = prompt()
        old = miss(server, engine, tokens, lora_path="old")
        assert not miss(server, engine, tokens, lora_path="new").agrees_with(old)


def test_decoding_in_a_mixed_step_is_not_taken_for_prefill(serve):
    patch = """
from kvtier.engine.scheduler.prefill_speed import PrefillSpeed
note = PrefillSpeed.step_scheduled
def show(speed, batch):
    if batch.prefills:
        print("prefills:", [len(each) for each in batch.prefills], batch.decodes, flush=True)
    note(speed, batch)
PrefillSpeed.step_scheduled = show
"""
    plain = {"return_logprob": False, "top_logprobs_num": 0}  # or SGLang mixes nothing
    with serve({}, "--enable-mixed-chunk", patch=patch) as engine, ThreadPoolExecutor() as threads:
        decoding = threads.submit(ask, engine, prompt(20), 200, **plain)
        until(lambda: "Decode batch" in engine.log.read_text())
        ask(engine, prompt(30), **plain)
        decoding.result()
    assert re.findall("prefills: (.*)", engine.log.read_text()) == ["[20] 0", "[30] 1"]


@pytest.mark.parametrize(
    ("model", "flags", "options", "cause", "before_weights"),
    [
        (QWEN, NO_BUFFER, {}, "models with recurrent state", True),
        ({}, ("--page-size", "1"), {}, "add --page-size 64", True),
        ({}, ("--pp-size", "2"), {}, "drop --pp-size", True),
        ({}, ("--speculative-algorithm", "EAGLE"), {}, "drop --speculative-algorithm", True),
        ({}, ("--disaggregation-mode", "decode"), {}, "to the prefiller alone", True),
        ({}, ("--tp-size", "2", "--nnodes", "2"), {}, "on one machine", True),
        ({}, ("--enable-hier",), {}, "drop --enable-hierarchical-cache", True),
        ({}, (), {"rma": "1GB"}, "did you mean 'ram'", True),
        ({}, (), {"env": {"SGLANG_USE_HND_KVCACHE": "1"}}, "in the layout hnd", False),
        ({}, ("--page-size", "1"), {"env": {"SGLANG_PLUGINS": "none"}}, "--page-size 64", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_take_one_line(serve, model, flags, options, cause, before_weights):
    engine = serve(model, *flags, **options)
    with pytest.raises(Exception, match="ended with status"), together(engine):
        pass
    log = engine.log.read_text()
    (line,) = re.findall("^kvtier: .*", log, re.M)
    assert cause in line
    if before_weights:
        assert "Traceback" not in log and "Load weight" not in log


@pytest.mark.parametrize("owner", ["Scheduler", "Req"])
def test_a_release_that_has_renamed_something_is_refused(serve, owner):
    patch = f"""
from kvtier.sglang.compat.names import NAMES
owner = next(each for each in NAMES if each.endswith(":{owner}"))
NAMES[owner] += " _since_renamed"
"""
    engine = serve({}, patch=patch)
    with pytest.raises(Exception, match=f"lacks .*{owner}._since_renamed"), together(engine):
        pass


FORMAT_1 = Path(__file__).with_name("format_1")
SMALL = GEMMA | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}


def test_chunks_of_format_1_still_hit(lab, folder):
    """Never write them again: if they stop hitting, so do users' caches."""
    shutil.copytree(FORMAT_1, lab.disk)
    server = lab.server("--disk", lab.disk, "--disk-size", "10MB")
    until(lambda: not server.status()["tiers"]["disk"]["recovering"])
    model, tokens = tiny_model(folder / "small", **SMALL), list(range(20, 150))
    with ForkedSglang(model, server, log=folder / "small.log", weights_id="fixture") as engine:
        warm = ask(engine, tokens, cache_salt="tenant", extra_key="key")
        assert sources(server, warm) == {"disk": 128, "computed": 2}
        assert len(files(lab.disk)) == 4 and warm.agrees_with(recomputed(engine, tokens))
