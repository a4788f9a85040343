"""Runs tests/vllm again on the newest vLLM, which `scripts/setup.sh` installs apart."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NEWEST = Path(sys.prefix, "vllm-newest")
# These have a case for each kind of KV and each model, which is where releases differ, or they run
# on this release alone. The pinned vLLM runs every case of the other tests.
NAMES = ("deepseek_v4", "kinds", "real_specs", "rebuilt", "offloading_models")
WHOLE = [f"tests/vllm/test_{name}.py" for name in NAMES]
WHOLE += ["tests/vllm/test_restore.py::test_a_prefix_comes_back_from_ram_and_from_disk"]
OPTIONS = ["--cases=2", *(f"--whole={name}" for name in WHOLE)]
OPTIONS += ["--deselect=tests/vllm/test_routers.py"]  # test_events.py compares what routers get


@pytest.mark.e2e
def test_the_contract_holds_on_the_newest_vllm():
    # vLLM keeps one description of each model class there, which two releases would take in turns.
    cache = str(NEWEST / "cache")
    environment = os.environ | {"PYTHONPATH": str(NEWEST), "VLLM_CACHE_ROOT": cache}

    def python(*arguments):
        run = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-5000:]
        return run.stdout

    found = python("-c", "import importlib.util as u; print(u.find_spec('vllm').origin)")
    assert found.startswith(str(NEWEST)), "run scripts/setup.sh"
    python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/vllm", *OPTIONS)
