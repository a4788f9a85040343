import json
import shutil
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kvtier.cli import app
from kvtier.protocol.geometry import Group
from kvtier.settings import Settings
from kvtier.tools import doctor
from kvtier.tools.doctor import model
from kvtier.tools.harness.server import scratch_server

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
GEMMA_3_27B = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 131072,
}
DENSE = model.Report(model="m", max_tokens=4096, groups=[(Group(16), 16_000)])


def with_vllm(test):
    return pytest.mark.e2e(pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")(test))


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Runs doctor's check of the model alone, in a folder that has the config as the model m."""

    def ask(line, config=LLAMA, *more):
        (tmp_path / "m").mkdir(exist_ok=True)
        (tmp_path / "m/config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        result = CliRunner().invoke(app, ["doctor", *line.split(), *more], catch_exceptions=False)
        findings = result.output.rpartition("\n\n")[2].splitlines()
        lines = [each.split(maxsplit=2) for each in findings if each[0] != " "]
        return result.exit_code, [f"{level} {text}" for level, of, text in lines if of == "model"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for slow in (doctor.gpus, doctor.copies, doctor.round_trip):
        monkeypatch.setattr(slow, "check", lambda settings: ())
    monkeypatch.setattr(doctor.tiers, "disk", lambda directory, settings: ())
    return ask


def texts(report, **settings):
    return [f"{each.level} {each.text}" for each in model.findings(report, Settings(**settings))]


@with_vllm
def test_a_dense_model_goes_by_vllms_file_and_the_connectors_keys(ask, tmp_path):
    (tmp_path / "vllm.yaml").write_text("model: m\ndtype: float32\ntensor-parallel-size: 2\n")
    keys = json.dumps({"kv_connector_extra_config": {"ram": "512MB"}})
    line = "--ram 1GB --disk d --disk-size 2048MB -- vllm serve --config vllm.yaml"
    # 5 layers of 2 heads of 64, for K and V, in 4 bytes: 5,120 bytes, and whole chunks only.
    assert ask(line, LLAMA, "--kv-transfer-config", keys) == (
        0,
        [
            "ok m is served: 5.12 kB a token, in chunks of 256 tokens",
            "ok RAM of 512 MB holds 99,840 tokens",
            "ok disk of 2.05 GB holds 399,872 tokens",
        ],
    )


@with_vllm
def test_gemmas_windows_are_counted_once_a_conversation(ask):
    chunk = 256 * 16 * 128 * 2 * 2  # of one layer
    conversation = 10 * 78 * chunk + 52 * 5 * chunk
    assert ask("--ram 9GB -- vllm serve m", GEMMA_3_27B) == (
        0,
        [
            "ok m is served: 81.9 kB a token and 545 MB of windows or state a conversation, "
            "in chunks of 256 tokens",
            f"ok RAM of 9 GB holds {9 * 10**9 * 20_000 // conversation:,} tokens, "
            "in conversations of 20,000",
        ],
    )


@with_vllm
def test_a_refusal_is_one_line(ask, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    code, (line,) = ask("-- vllm serve m --distributed-executor-backend external_launcher")
    assert code == 1 and line.startswith("FAIL kvtier needs one scheduler for all ranks")


@with_vllm
def test_vllms_own_offloading_becomes_the_pool(ask, tmp_path):
    (tmp_path / "vllm.yaml").write_text("kv-offloading-size: 1\nkv-transfer-config: {}")
    code, (_, line) = ask("-- vllm serve m --config vllm.yaml")
    assert code == 0 and line.startswith("ok RAM of 1.07 GB holds")


@with_vllm
def test_a_mistyped_flag_is_one_line(ask):
    assert ask("-- vllm serve m --max-modle-len 9") == (
        1,
        ["FAIL vllm serve: unrecognized arguments: --max-modle-len 9"],
    )


@pytest.mark.parametrize("command", ["vllm", "vllm srve m", "serve m", "m"])
def test_a_mistyped_command_is_one_line(ask, command):
    code, (line,) = ask(f"-- {command}")
    assert code == 1 and line.startswith("FAIL The command must begin with vllm serve")


def test_without_a_command_no_model_is_checked(ask):
    assert ask("--ram 1GB") == (0, [])


def test_a_crash_fails_only_before_the_config_has_passed(ask, monkeypatch):
    monkeypatch.setattr(model, "_CHILD", "import os; os._exit(9)")
    assert ask("-- vllm serve m") == (
        1,
        ["FAIL vLLM cannot start this command: it ended with status 9"],
    )
    passed = """import sys; open(sys.argv[1], "w").write('{"model": "m"}'); sys.exit(9)"""
    monkeypatch.setattr(model, "_CHILD", passed)
    code, (line,) = ask("-- vllm serve m")
    assert code == 0 and line.startswith("warn m: the config passes, but the KV's size is unknown")


def test_state_is_counted_for_two_boundaries_of_the_longest_conversation():
    groups = [(Group(512), 512_000), (Group(512, window=1, recurrent=True), 10**6)]
    report = model.Report(
        model="m", max_tokens=2048, machines=2, groups=groups, draft_left_out=True
    )
    assert texts(report, ram=40_480_000) == [
        "ok m is served: 1 kB a token and 2 MB of windows or state a conversation "
        "on each of 2 machines, in chunks of 512 tokens",
        "ok RAM of 40.5 MB holds 20,480 tokens, in conversations of 2,048",
        "warn the draft model's KV is left out",
    ]
    assert texts(report, ram=4_000_000)[1] == (
        "warn RAM of 4 MB holds less than one conversation of 2,048 tokens, which takes 4.05 MB"
    )


def test_a_chunk_must_fit_the_model_and_the_pool():
    assert texts(DENSE, chunk_size=8192, ram=10**9) == [
        "warn m is served, but 4,096 tokens do not fill a chunk of 8,192"
    ]
    assert texts(DENSE, ram=200_000)[1] == "warn RAM of 200 kB holds 0 tokens"


def test_the_default_disk_is_half_of_the_free_space(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=512 * 10**6))
    disks = (str(tmp_path / "a"), str(tmp_path / "b"))
    assert texts(DENSE, disk=disks)[2] == "ok disk of 256 MB holds 256,000 tokens"


def test_a_running_server_has_its_own_sizes():
    with scratch_server(1 << 20, "--chunk-size", "512") as server:
        assert texts(DENSE, socket=str(server.socket), ram=10**9) == [
            "ok m is served: 1 kB a token, in chunks of 512 tokens",
            "ok RAM of 1.05 MB holds 1,024 tokens",
        ]
