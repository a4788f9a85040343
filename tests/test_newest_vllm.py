"""Runs tests/vllm again on the newest vLLM, which `scripts/setup.sh` installs apart."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NEWEST = Path(sys.prefix, "vllm-newest")
SEEDS = 12  # of the promise's mixes, which the pinned vLLM runs in full


@pytest.mark.e2e
@pytest.mark.parametrize("half", [0, 1])  # together they near one test's time limit
def test_the_contract_holds_on_the_newest_vllm(half):
    environment = os.environ | {"PYTHONPATH": str(NEWEST)}

    def python(*arguments):
        run = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-5000:]
        return run.stdout

    found = python("-c", "import importlib.util as u; print(u.find_spec('vllm').origin)")
    assert found.startswith(str(NEWEST)), "run scripts/setup.sh"
    files = sorted(ROOT.glob("tests/vllm/**/test_*.py"))[half::2]
    python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--seeds={SEEDS}", *files)
