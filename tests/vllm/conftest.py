import contextlib
import os
import tempfile
import uuid
from pathlib import Path

import pytest

from kvtier.engine.copiers import selftest, trials
from kvtier.engine.scheduler import pauses
from kvtier.tools.harness.processes import wait_until
from tests.support.servers import ForkedServer

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


class Server(ForkedServer):
    def wait_until_idle(self):
        """After every fault: no ticket, pin or write is left."""

        def idle():
            status = self.status()
            writes = status["tiers"].get("disk", {}).get("pending_writes")
            return not (status["tickets"] or status["pins"] or writes)

        wait_until(idle, "the server to let go of everything", 20)

    def wait_for(self, condition):
        wait_until(lambda: condition(self.status()), "the server's status to change", 20)

    def files(self):
        self.wait_until_idle()
        return sorted(self.socket.parent.glob("disk/kvtier/v1/*/*"), key=os.path.getmtime)


@contextlib.contextmanager
def started_server(*flags):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        flags = ("--ram", "64MB", "--disk", f"{folder}/disk", "--disk-size", "1GB", *flags)
        with Server(*flags, socket=folder / "socket", log=folder / "log") as server:
            yield server
            print(server.log.read_text())
            server.check_alive()


@pytest.fixture(autouse=True)
def brief_self_tests(monkeypatch):
    """Hundreds of shards start here. Each still proves its copies, on fewer bytes and pages."""
    monkeypatch.setattr(selftest, "_TRIAL_BYTES", 1 << 20)
    monkeypatch.setattr(selftest, "MAX_BATCH_PAGES", 16)
    monkeypatch.setattr(trials, "_TIMED_RUNS", 1)


@pytest.fixture
def no_hurry(monkeypatch):
    """However busy this machine is, an engine pauses until the server has answered."""
    monkeypatch.setattr(pauses, "_LONGEST_SECONDS", 30)


@pytest.fixture(scope="session")
def shared_server():
    with started_server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.start().wait().clear()
    yield shared_server
    shared_server.wait_until_idle()


@pytest.fixture
def own_server():
    """Starts a server with other flags."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(started_server(*flags))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.vllm.rig import write_model

    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(server, model):
    """Starts engines, which stop when the test ends."""
    from tests.vllm.rig import running

    def start(kind="full", role="kv_both", server=server, model=model, connector=None, **arguments):
        connector = connector or server.connector(role) | {"engine_id": uuid.uuid4().hex}
        rig = running(model, connector, kind, **arguments)
        return stack.enter_context(rig)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def plain_engine(model):
    """Starts engines that have no connector."""
    from tests.vllm.rig import running

    with contextlib.ExitStack() as stack:
        yield lambda kind="full", **more: stack.enter_context(running(model, None, kind, **more))
