"""The doctor and the benchmarks, in SGLang's environment."""

import json
import os
import subprocess

from tests.e2e.sglang.engines import BIN, ENV, command
from tests.support import serving
from tests.support.serving import SMOLLM, tiny_model


def test_doctor(lab):
    serving.download_smollm()
    doctor = [BIN / "kvtier", "doctor", "--ram", "100MB", "--socket", lab.socket]
    done = subprocess.run(
        [*doctor, "--", *command(SMOLLM)], env=os.environ | ENV, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok    SGLang      1.0.1" in done.stdout and "vLLM" not in done.stdout
    assert "46.1 kB a token" in done.stdout and "holds 2,048 tokens" in done.stdout


def bench(folder, *arguments, programs=BIN):
    words = [programs / "kvtier", "bench", *arguments[:1], "--output", folder, *arguments[1:]]
    done = subprocess.run(words, env=os.environ | ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "results.json").read_text())


def test_the_paced_benchmark_beside_the_hierarchical_cache(tmp_path):
    sizes = ["--bytes-per-token", "1024", "--device", "8MB", "--ram", "64MB", "--disk-size", "1GB"]
    workload = ["--prompt-tokens", "2048", "--branches", "2", "--repeats", "1", "--answer-len", "2"]
    systems = [
        "--engine",
        "sglang",
        "--systems",
        "kvtier,sglang-hicache",
        "--prefill-speed",
        "5000",
    ]
    results = bench(tmp_path, "fan-out", *sizes, *workload, *systems)
    counted = {(run["system"], run["case"]): run["sources"] for run in results["runs"]}
    for system in ("kvtier", "sglang-hicache"):
        assert counted[system, "2 subagents from RAM"]["ram"] == 2048
        assert counted[system, "2 subagents from disk"]["disk"] >= 2048


def test_the_benchmark_of_a_users_command(tmp_path, release):
    installed = release.install("git", "sglang")
    sizes = ["--ram", "64MB", "--disk-size", "1GB", "--repeats", "1", "--systems", "kvtier"]
    # This starts in half the time of SGLang's own, which test_real_model.py runs.
    launcher = tmp_path / "sglang"
    module = "kvtier.tools.bench.sglang.launch"
    launcher.write_text(f'#!/bin/sh\nshift\nexec {installed}/python -m {module} "$@"')
    launcher.chmod(0o755)
    engine = [launcher, "serve", *command(tiny_model(tmp_path / "tiny"))[3:]]
    results = bench(tmp_path / "out", "tiers", *sizes, "--", *engine, programs=installed)
    assert results["versions"]["sglang"] == "1.0.1" and not results["paced"]
    assert next(run for run in results["runs"] if run["case"] == "RAM")["sources"]["ram"] >= 256
