import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from kvtier.tools.harness.processes import CacheServer

# Several engines share few cores here, so their threads must not spin while they wait.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.e2e)


@pytest.fixture(scope="module")
def folder():
    """On a disk, and short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="kvtier-test-", dir="/var/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="module", autouse=True)
def no_compiler():
    """Even with --enforce-eager, vLLM would have g++ build kernels for log-probabilities."""
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        yield


@pytest.fixture(autouse=True)
def show_logs(folder):
    yield
    for log in sorted(folder.glob("*.log")):
        lines = log.read_text(errors="replace").splitlines()
        lines = [line for line in lines if " leaked " not in line]  # Triton's, at every exit
        print(f"--- {log.name}", *lines[-60:], sep="\n")


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--ram", "400MB", "--disk", str(folder / "disk"), "--disk-size", "2GB"]
    with CacheServer(*flags, socket=folder / "socket", log=folder / "server.log") as server:
        yield server
