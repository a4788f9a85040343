import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from kvtier.tools.harness.server import CacheServer
from tests.e2e.forked import ForkedEngine
from tests.support.serving import TINY_FLAGS, TINY_SPEED, tiny_model

# Several engines share few cores here, so their threads must not spin while they wait.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Or ranks would listen for each other on the address of the host's name.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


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


@pytest.fixture
def serve(server, folder, request):
    """Makes an engine for a tiny model of these settings, with an empty cache."""
    name = request.node.name
    log = folder / f"{name}.log"

    def start(model, *flags, env=None):
        model = tiny_model(folder / name, **model)
        connector = server.connector(prefill_speed=TINY_SPEED)
        return ForkedEngine(model, *TINY_FLAGS, *flags, connector=connector, env=env, log=log)

    server.clear()
    yield start
    assert "cannot read the weights" not in log.read_text()
