"""Runs a part of the suite in the environments that `scripts/pythons.sh` builds.

One has the oldest CPython with the lowest version of each dependency, and one the newest of all.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from kvtier import __version__
from tests.support.needs import lacking

pytestmark = pytest.mark.e2e  # `make quick` builds neither environment

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REBUILD = "run scripts/pythons.sh, as `make test` does"

# These need neither torch nor vLLM, and between them they use every dependency and extra.
PART = [
    "tests/cli",
    "tests/doctor",
    "tests/remote/test_contract.py",
    "tests/remote/test_valkey.py::test_a_round_trip_by_either_scheme",
    "tests/remote/test_s3.py::test_the_urls_endpoint_wins_over_every_variable",
    "tests/server/test_controls.py",
    "tests/simulate",
    "tests/backends",
    "tests/test_examples.py",
    "tests/settings/test_settings.py",
    "tests/settings/test_lmcache.py",
    "tests/test_standard_library.py",
    "tests/test_wire.py",
]


def run(environment, program, *arguments):
    path = Path(sys.prefix, "pythons", environment, "bin", program)
    if not path.exists():
        lacking(f"{path} is missing: {REBUILD}")
    variables = os.environ | {
        "PYTHONPATH": str(ROOT / "src"),  # the environment may be from another checkout
        "PYTHONDONTWRITEBYTECODE": "",  # else each server compiles all that it imports
    }
    done = subprocess.run(
        [path, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]
    return done.stdout.strip()


def test_the_pythons_are_the_oldest_and_the_newest_that_are_claimed():
    claimed = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
    assert PROJECT["requires-python"] == f">={claimed[0]}"
    for environment, version in (("lowest", claimed[0]), ("newest", claimed[-1])):
        assert run(environment, "python", "--version").startswith(f"Python {version}."), REBUILD


def test_the_lowest_versions_are_those_that_are_declared():
    extras = (line for extra in PROJECT["optional-dependencies"].values() for line in extra)
    declared = {}
    for requirement in map(Requirement, [*PROJECT["dependencies"], *extras]):
        (bound,) = (clause for clause in requirement.specifier if clause.operator == ">=")
        declared[requirement.name] = Version(bound.version)
    script = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    installed = map(Version, run("lowest", "python", "-c", script, *declared).split())
    advice = f"{REBUILD}, and give each bound a release that can be installed"
    assert dict(zip(declared, installed, strict=True)) == declared, advice


@pytest.mark.parametrize("environment", ["lowest", "newest"])
def test_kvtier_works(environment):
    assert run(environment, "kvtier", "--version") == __version__
    # The main environment runs every case.
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--cases=4"]
    run(environment, "python", "-m", "pytest", *options, *PART)
