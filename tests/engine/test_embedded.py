"""Which servers an engine restarts. Each `EmbeddedServer` stands for one process of a launch."""

import contextlib
import os
import shutil
import signal

import pytest

from kvtier.engine import embedded
from kvtier.engine.autostart import ensure_server
from kvtier.engine.embedded import EmbeddedServer, ServerKind, attach
from kvtier.errors import UserError
from kvtier.protocol import Command
from kvtier.protocol.client import ask, is_served
from kvtier.settings import Settings
from tests.support.servers import until

pytestmark = pytest.mark.fault(5)


@pytest.fixture
def settings(lab):
    return Settings(socket=str(lab.socket), ram=4 << 20, http_port=0, autostart=True)


@pytest.fixture
def process(settings, monkeypatch):
    monkeypatch.setattr(embedded, "_PAUSE_SECONDS", (0.01,))
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(EmbeddedServer(settings)))


def pid_at(lab):
    try:
        return ask(str(lab.socket), Command("status"))["pid"]
    except UserError:
        return None


def test_no_process_takes_the_socket_of_a_standalone_server_that_restarts(lab, process):
    server = lab.server(env={"KVTIER_AUTOSTART": "true"})  # settings shared with its engines
    early = process()
    server.kill()
    shutil.rmtree(lab.folder)  # as systemd does with a service's folder
    late = process()
    assert (early.kind, late.kind) == (ServerKind.STANDALONE,) * 2
    assert not lab.folder.exists()
    lab.folder.mkdir()
    assert server.start().wait().pid == pid_at(lab)

    server.kill()
    early.close()
    late.close()
    assert process().kind is ServerKind.PRIVATE  # nobody waits for the other any more


def test_a_private_server_is_restarted_by_an_engine_that_only_joined_it(lab, settings, process):
    with ensure_server(settings):
        joiner = process()
    first = pid_at(lab)
    os.kill(first, signal.SIGKILL)
    until(lambda: pid_at(lab) not in (None, first))
    joiner.close()
    until(lambda: not lab.socket.exists())


def test_a_standalone_server_that_replaces_a_private_one_is_left_alone(lab, settings):
    lab.server()
    with contextlib.closing(attach(settings, ServerKind.PRIVATE)) as attachment:
        assert attachment.kind is ServerKind.STANDALONE


def test_a_server_that_does_not_say_its_kind_is_not_replaced(lab, settings, process, monkeypatch):
    monkeypatch.setattr("kvtier.engine.autostart._GREETING_SECONDS", 0.05)
    monkeypatch.setattr(embedded, "_ANSWER_SECONDS", 0.05)
    server = lab.server()
    os.kill(server.pid, signal.SIGSTOP)
    engine = process()
    assert engine.kind is ServerKind.UNKNOWN
    os.kill(server.pid, signal.SIGKILL)
    server.kill()
    assert attach(settings, engine.kind).kind is ServerKind.UNKNOWN
    assert not is_served(settings.socket)
    server.start().wait()
    until(lambda: engine.kind is ServerKind.STANDALONE)


def test_an_engine_with_no_folder_of_its_own_still_joins(lab, process, monkeypatch):
    def refuse():
        raise UserError("read-only")

    monkeypatch.setattr(embedded, "runtime_directory", refuse)
    lab.server()
    assert process().kind is ServerKind.STANDALONE
