"""`kvtier bench WORKLOAD -- vllm serve ...` around a stand-in for vLLM, and once around vLLM."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvtier.cli.bench import app
from kvtier.errors import UserError
from kvtier.tools.bench import systems
from kvtier.tools.bench.results import load
from kvtier.tools.harness.processes import wait_until
from tests.support.serving import SMOLLM, download_smollm

SMALL = "--ram 20MB --disk-size 50MB"
QUICK = "no-reuse --repeats 1 --prompts 2"


class Bench:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.output, self.disk, self.vllm = folder / "output", folder / "disk", folder / "vllm"
        self.disk.mkdir()
        fake = Path(__file__).with_name("fake_vllm.py")
        self.vllm.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(fake)])} "$@"\n')
        self.vllm.chmod(0o755)

    def words(self, options, flags="", **settings):
        self._monkeypatch.setenv("FAKE_VLLM", json.dumps(settings | {"folder": str(self.folder)}))
        places = ["--output", str(self.output), "--disk-dir", str(self.disk)]
        return [*options.split(), *places, "--", str(self.vllm), "serve", "m", *flags.split()]

    def run(self, options, flags="", **settings):
        return CliRunner().invoke(app, self.words(f"{options} {SMALL}", flags, **settings))

    def recorded(self, name):
        path = self.folder / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def written(self):
        return "".join(path.read_text() for path in self.output.glob("*.*"))

    def running(self):
        """The engines and their workers, and the servers that were given our disk."""
        pids = {pid for launch in self.recorded("launches") for pid in launch["pids"]}
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                words = (process / "cmdline").read_bytes()
                if words and (int(process.name) in pids or bytes(self.disk) in words):
                    found.add(int(process.name))
        return found


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    bench = Bench(tmp_path, monkeypatch)
    yield bench
    left = bench.running()
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left and not list(bench.disk.iterdir())


def test_every_system_gets_the_command_and_the_same_sizes(bench, monkeypatch):
    for name in ("WEIGHTS_ID", "COPY_PATH", "REMOTE"):
        monkeypatch.setenv(f"KVTIER_{name}", "x")
    flags = "--host 192.0.2.1 --port=1 --served-model-name mine --api-key sesame --hf_token=hf_abc"
    outcome = bench.run("no-reuse --device 4MB", flags, device="cuda", ranks=2)
    assert outcome.exit_code == 0, outcome.exception

    plain, ours, theirs = launches = bench.recorded("launches")
    assert [each["connector"] for each in launches] == [
        "none",
        "KVTierConnector",
        "OffloadingConnector",
    ]
    for launch in launches:
        assert " ".join(launch["words"]).startswith(f"serve m {flags} --host 127.0.0.1 --port ")
        assert launch["env"]["VLLM_NO_USAGE_STATS"] == "1"
        assert launch["env"]["VLLM_CPU_NUM_OF_RESERVED_CPU"] == "1"
        assert not launch["crowded"]
    assert {name for name in ours["env"] if name.startswith("KVTIER_")} == {
        "KVTIER_WEIGHTS_ID",
        "KVTIER_COPY_PATH",
    }
    assert not any(name.startswith("KVTIER_") for name in plain["env"])
    assert theirs["extra"]["cpu_bytes_to_use"] == 10_000_000  # for each of two ranks

    results = load(bench.output)
    [lengths] = {tuple(r.prompt_tokens for r in run.requests) for run in results.runs}
    assert len(results.runs) == 3 and not results.paced
    assert set(lengths) == {results.settings["prompt_tokens"]}
    assert 2 * 8000 * 0.95 < sum(lengths) < 4 * 8000
    assert all(request["ignore_eos"] for request in bench.recorded("requests"))

    page = (bench.output / "report.html").read_text()
    assert page.partition("</h1>")[2].startswith("<p>kvtier is ")
    assert "\nno-reuse\nkvtier is " in outcome.output
    for text in (page, outcome.output):
        assert "LMCache was left out: install it" in text
    assert "--served-model-name mine" in page
    assert not any(secret in bench.written() + outcome.output for secret in ("sesame", "hf_abc"))


def test_multi_round_overflows_the_device_and_is_repeatable(bench, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    outcome = bench.run("multi-round --systems no-cache --qps 20")
    assert outcome.exit_code == 0, outcome.exception
    first = load(bench.output)
    [run] = first.runs
    assert sum(request.prompt_tokens for request in run.requests if request.turn == 1) > 2 * 8000
    assert any(request.measured for request in run.requests)
    assert "it needs a GPU" in bench.written()

    [flags] = [note.partition(" gets ")[2] for note in first.notes if " gets " in note]
    assert bench.run(f"multi-round --systems no-cache {flags}").exit_code == 0
    assert load(bench.output).settings == first.settings


def test_backlog_is_scaled_to_the_model_and_a_peer_alone_still_runs(bench):
    outcome = bench.run("backlog --repeats 1 --systems vllm-offloading", device="cuda")
    assert outcome.exit_code == 0, outcome.exception
    [run] = load(bench.output).runs
    assert run.system == "vllm-offloading"
    assert 1800 < max(request.prompt_tokens for request in run.requests) < 2048
    assert bench.recorded("resets")[-1]["path"].endswith("reset_external=true")


@pytest.mark.parametrize(
    ("option", "advice"),
    [("--device 0", "CUDA_VISIBLE_DEVICES"), ("--serve-flags=--bogus", "No such option")],
)
def test_a_mistake_shows_before_any_engine_starts(bench, option, advice):
    assert advice in str(bench.run(f"{QUICK} {option}").exception)
    assert not bench.recorded("launches")


def test_the_report_says_what_held_the_caches_back(bench, monkeypatch, tmp_path):
    def too_small(path, usage=shutil.disk_usage):
        return usage(path)._replace(free=10**6) if path == "/dev/shm" else usage(path)

    def outgrown(self):
        raise UserError("its files outgrew --disk-size")

    monkeypatch.setattr(shutil, "disk_usage", too_small)
    monkeypatch.setattr(systems.KVTier, "has_lost_hits", lambda self: True)
    monkeypatch.setattr(systems.Offloading, "check_quota", outgrown)
    outcome = bench.run(QUICK, device="cuda")
    assert outcome.exit_code == 0, outcome.exception
    for note in ("/dev/shm has only 1 MB", "did not hold the workload", "offloading was left out"):
        assert note in bench.written()


def test_tiers_asks_one_rank(bench):
    outcome = bench.run("tiers --repeats 1 --systems no-cache", ranks=2)
    assert outcome.exit_code == 0, outcome.exception
    assert [run.case for run in load(bench.output).runs] == ["cold", "device hit"]
    assert [(r["tokens"], r["rank"]) for r in bench.recorded("requests")[-2:]] == [(1793, "0")] * 2


@pytest.mark.parametrize("named", [False, True])
def test_a_peer_that_cannot_start_fails_the_command_only_if_it_was_named(bench, named):
    options = QUICK + " --systems no-cache,vllm-offloading" * named
    outcome = bench.run(options, "--hf-token hf_abc", device="cuda", fails="OffloadingConnector")
    assert isinstance(outcome.exception, UserError) if named else outcome.exit_code == 0
    results = load(bench.output)
    assert "out of cheese" in "".join(results.errors if named else results.notes)
    assert results.runs
    assert "hf_abc" not in bench.written() + outcome.output + str(outcome.exception)


def test_a_run_ends_when_its_engine_dies(bench):
    options = "multi-round --systems no-cache --qps 20 --time 9000"
    options += " --shared-system-prompt 0 --user-history-prompt 1000"
    assert "ended with status 9" in str(bench.run(options, dies_at=1016).exception)


def test_a_command_that_cannot_start_is_tried_once(bench):
    error = bench.run(QUICK, "--hf-token hf_abc", fails="none").exception
    assert isinstance(error, UserError)
    assert "out of cheese" in str(error) and "hf_abc" not in str(error)
    assert len(bench.recorded("launches")) == 1


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("pd", "two engines at once"),
        ("soak", "only the paced engine"),
        ("no-reuse --prefill-speed 22000", "leave out --prefill-speed"),
        ("multi-round --shape gemma3", "leave out --shape"),
        ("slow-disk --bytes-per-token 512", "leave out --bytes-per-token"),
        ("backlog --base-url http://127.0.0.1:1", "leave out --base-url"),
        ("multi-round --api-key k", "leave out --api-key"),
        ("multi-round --systems floor", "choose from no-cache"),
        ("multi-round --qps 0", "positive numbers"),
        ("multi-round --time 5 --warmup 5", "--warmup shorter"),
        ("multi-round --ram 900PB", "Lower --ram"),
        ("multi-round --disk-size 900PB", "lower --disk-size"),
        ("multi-round --serve-flags '", "as in a shell"),
        ("tiers --parts hardware", "add it to --parts"),
    ],
)
def test_mistakes_are_refused_before_an_engine_starts(bench, options, advice):
    error = CliRunner().invoke(app, bench.words(options)).exception
    assert isinstance(error, UserError) and advice in str(error)
    assert not bench.recorded("launches")


@pytest.mark.parametrize("command", ["vllm serve m --dtype half", "python -m vllm.x --model m"])
def test_a_forgotten_separator_is_explained(command):
    error = CliRunner().invoke(app, ["multi-round", *command.split()]).exception
    assert "put -- before the command" in str(error)


@pytest.mark.parametrize(
    ("number", "trouble", "sign"),
    [
        (signal.SIGINT, {"never_ready": "KVTierConnector"}, "launches"),
        (signal.SIGINT, {"hangs": "KVTierConnector"}, "requests"),
        (signal.SIGTERM, {"hangs": "KVTierConnector"}, "requests"),
        (signal.SIGHUP, {"never_ready": "KVTierConnector"}, "launches"),
    ],
    ids=["Ctrl-C at start-up", "Ctrl-C", "SIGTERM", "SIGHUP at start-up"],
)
def test_a_signal_leaves_nothing_but_the_results_so_far(bench, number, trouble, sign):
    child = launch(bench, QUICK, **trouble)
    wait_until(lambda: any(r["connector"] != "none" for r in bench.recorded(sign)), "kvtier")
    assert len(bench.running()) == 4  # with the benchmark and its server
    child.send_signal(number)
    check_clean_exit(bench, child, number)
    assert [run.system for run in load(bench.output).runs] == ["no-cache"]
    assert "interrupted" in (bench.output / "report.html").read_text()
    assert not Path(bench.recorded("launches")[-1]["extra"]["socket"]).parent.exists()


def test_repeated_ctrl_c_amid_traffic_ends_an_engine_that_will_not_stop(bench):
    child = launch(bench, "multi-round --qps 20 --time 600 --warmup 500", stubborn=True)
    wait_until(lambda: len(bench.recorded("requests")) > 10, "traffic")
    child.send_signal(signal.SIGINT)
    wait_until(lambda: bench.recorded("terminations"), "the engine to be asked to end")
    wait_until(lambda: child.send_signal(signal.SIGINT) or child.poll() is not None, "the exit")
    check_clean_exit(bench, child, signal.SIGINT)


def launch(bench, options, **settings):
    words = bench.words(f"{options} {SMALL}", **settings)
    return subprocess.Popen(
        [sys.executable, "-m", "kvtier", "bench", *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under nohup
    )


def check_clean_exit(bench, child, number):
    assert child.communicate(timeout=120)[1] == ""
    assert child.returncode == 128 + number
    assert not bench.running()


@pytest.mark.e2e
def test_real_vllm_is_measured_with_and_without_kvtier(bench, monkeypatch):
    download_smollm()
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # as in tests/e2e
    options = "tiers --repeats 1 --device 120MB --ram 200MB --disk-size 500MB"
    options += f" --output {bench.output} --disk-dir {bench.disk}"
    command = f"vllm serve {SMOLLM} --dtype float32 --enforce-eager --max_model_len=1024"
    command += " --served-model-name small --api-key sesame"
    outcome = CliRunner().invoke(app, f"{options} -- {command}".split())
    assert outcome.exit_code == 0, outcome.exception
    results = load(bench.output)
    assert results.settings["prompt_tokens"] == 513  # a quarter of the device, in whole chunks
    sources = {run.case: run.sources for run in results.runs if run.system == "kvtier"}
    assert (sources["RAM"]["ram"], sources["disk"]["disk"]) == (512, 512)
    assert re.search(r"\ntiers\nkvtier is .* no cache .*\(RAM\)\n", outcome.output)
    assert any("this engine runs on a CPU" in note for note in results.notes)
    assert "sesame" not in bench.written()
