"""`make gpu`, rehearsed on the CPU."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kvtier.tools.bench.gpu.targets import judge
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.processes import _SETTINGS
from tests.support.servers import until

ROOT = Path(__file__).parent.parent
SCRIPT = runpy.run_path(ROOT / "scripts/gpu.py")
CRASHING_STEP = """
import os, subprocess
server = subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=-3, stderr=-3)
print(server.pid, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.e2e
def test_it_runs_without_vllm_and_says_that_no_gpu_was_tested(tmp_path):
    startup = (ROOT / "tests/support/startup/sitecustomize.py").read_text()
    (tmp_path / "sitecustomize.py").write_text(f"{startup}sys.modules['vllm'] = None")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"RESULT={tmp_path}/the result.json"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "NO GPU WAS TESTED" in done.stdout and ": met" not in done.stdout
    for target in ("90% or more", "75% or more", "3% or less"):
        assert f"target {target}" in done.stdout

    result = json.loads((tmp_path / "the result.json").read_text())
    assert (result["device"], result["on_a_gpu"]) == ("the CPU", False)
    assert [step["outcome"] for step in result["steps"]] == ["passed"] * 4
    assert any("logits" in line and "PASSED" in line for line in result["steps"][1]["output"])
    assert len(result["figures"]) == 16 and len(result["choices"]) == 3


def test_no_setting_of_the_host_reaches_a_step(tmp_path, monkeypatch):
    for prefix in _SETTINGS:
        monkeypatch.setenv(f"{prefix}DISK", "/mnt/production")
    assert "/mnt/production" not in SCRIPT["with_packages"](tmp_path).values()


@pytest.mark.parametrize(
    ("program", "seconds", "outcome"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, "failed with status -9"),
        ("import time; time.sleep(600)", 1, "stopped after 1 s"),
    ],
)
def test_a_step_that_crashes_or_hangs_is_recorded(program, seconds, outcome):
    assert SCRIPT["run_step"]("step", ["-c", program], os.environ, seconds)["outcome"] == outcome


def test_a_step_that_crashes_leaves_a_result_and_no_server(tmp_path):
    (tmp_path / "crash.py").write_text(CRASHING_STEP)
    program = "import sys; sys.path.insert(0, 'scripts'); import gpu; run = gpu.run_step;"
    program += (
        f"gpu.run_step = lambda name, _, *rest: run(name, [{str(tmp_path / 'crash.py')!r}], *rest);"
    )
    program += f"sys.exit(gpu.main(gpu.Path({str(tmp_path / 'result.json')!r})))"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 1
    for step in json.loads((tmp_path / "result.json").read_text())["steps"]:
        assert step["outcome"] == "failed with status -9"
        until(lambda pid=step["output"][0]: not Path("/proc", pid, "exe").exists())


def test_carried_wheels_are_used_without_being_installed(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
    monkeypatch.setitem(SCRIPT["with_packages"].__globals__, "WHEELS", tmp_path)
    variables = SCRIPT["with_packages"](tmp_path / "packages")
    subprocess.run([sys.executable, "-c", "import carried"], env=variables, check=True)

    (tmp_path / "packages/msgspec.py").write_text("raise ImportError('no msgspec')")
    with pytest.raises(SystemExit, match=r"(?s)no msgspec.*make gpu-wheels"):
        SCRIPT["with_packages"](tmp_path / "packages")


def test_each_target_is_judged_by_its_worst_figure():
    ratios = {f"{way}, {n} pages": 0.95 for way in ("load", "store") for n in ("8 KiB", "64 KiB")}
    ratios |= {"load, mixed pages": 0.8, "store, mixed pages": 0.7}
    ratios |= {f"model speed beside copies, {n} pages": 0.99 for n in ("8 KiB", "mixed")}
    ratios |= {"model speed beside copies, 64 KiB pages": 0.96}
    figures = [Figure(name, 10 * ratio, "", "higher", limit=10) for name, ratio in ratios.items()]
    verdicts = judge([*figures, Figure("self-test", 1.5, "s", "lower")])
    assert [(verdict.measured, verdict.met) for verdict in verdicts] == [
        ("95% of a pinned copy", True),
        ("70% of a pinned copy", False),
        ("4.0% slower", False),
        ("1.50 s", True),
    ]
    assert {(v.measured, v.met) for v in judge(figures[:1])} == {("not measured", False)}
