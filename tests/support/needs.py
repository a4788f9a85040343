"""What the tests need of the machine."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT_OR_NAMESPACES = "root, or scripts/pytest.sh on a system that allows user namespaces"
# For a plain `pytest`. A part of the suite runs in other environments, and .venv may be elsewhere.
_INSTALLED = (Path(sys.prefix, "programs/bin"), Path(__file__).parents[2] / ".venv/programs/bin")
_STATUS = Path("/proc/self/status")
_CAP_SYS_ADMIN = 21


def lacking(reason):
    """Ends the test: a skip, but in CI a failure."""
    (pytest.fail if os.getenv("CI") else pytest.skip)(reason)


def program(name):
    for folder in (*_INSTALLED, None):
        if path := shutil.which(name, path=folder):
            return path
    return lacking(f"{name} is missing: `make test` installs it")


def other_users():
    if os.geteuid():
        lacking("acting as another user needs root")


def mounts():
    if not _has_capability(_CAP_SYS_ADMIN):
        lacking(f"mounting needs {ROOT_OR_NAMESPACES}")


def _has_capability(number):
    (line,) = (line for line in _STATUS.read_text().splitlines() if line.startswith("CapEff:"))
    return int(line.split()[1], 16) >> number & 1
