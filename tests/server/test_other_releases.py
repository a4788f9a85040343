"""Beside another release, each side works, or says in one line why it cannot."""

import logging
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from kvtier import protocol
from kvtier.protocol.client import Client
from kvtier.server.repeats import QUIET_SECONDS, DropRepeats
from tests.released import protocol_1
from tests.support.servers import kvtier, load, store, until

MISMATCH = (
    f"it is an older kvtier, with protocol version 1 against version {protocol.VERSION} here: "
    "install the same release on both sides"
)


def test_the_server_logs_an_older_engine_once_however_often_it_retries(lab):
    server = lab.server()
    openings = (protocol_1.SCHEDULER_HELLO, protocol_1.WORKER_HELLO, protocol_1.STATUS_COMMAND)
    for opening in openings * 3:
        # From these eight bytes, the older side learns our version.
        greeting = b"kvtier" + protocol.VERSION.to_bytes(2, "little")
        assert protocol_1.call(lab.socket, opening).startswith(greeting)
    store(engine := lab.engine(), "a", 2)
    assert load(engine, "a", 2) == 2
    (line,) = (line for line in server.log.read_text().splitlines() if " INFO " not in line)
    assert line.endswith(MISMATCH)


def test_a_line_is_logged_again_only_after_it_has_stayed_away():
    repeats = DropRepeats()

    def passes(line, at):
        return repeats.filter(logging.makeLogRecord({"msg": line, "created": at}))

    assert passes("refused", 0) and passes("another reason", 0)
    assert not any(passes("refused", at) for at in range(5, 601, 5))
    assert passes("refused", 601 + QUIET_SECONDS)


def test_a_process_logs_each_turn_of_an_upgrade_once(lab, monkeypatch):
    """The server is away, comes back as another release, and then as the right one."""
    monkeypatch.setattr("kvtier.protocol.client._RETRY_AFTER_REFUSAL_SECONDS", 0)
    clients = [Client(str(lab.socket), protocol.WorkerHello("e", n, ())) for n in range(3)]
    welcomed = set()

    def poll():
        for client in clients:
            if any(isinstance(message, protocol.Welcome) for message in client.poll()):
                welcomed.add(client)
        return True

    with protocol_1.lines_about(lab.socket) as lines:
        poll()
        with protocol_1.serving(lab.socket) as older:
            until(lambda: poll() and older.refused >= 3 * len(clients))
        lab.server()
        until(lambda: poll() and len(welcomed) == len(clients))
    for client in clients:
        client.close()
    away, mismatch, back = lines
    assert "No such file" in away and mismatch.endswith(MISMATCH) and back.endswith("is back")


def test_status_names_an_older_server_in_one_line(lab):
    with protocol_1.serving(lab.socket):
        result = kvtier("status", "--socket", lab.socket)
    (line,) = result.stderr.splitlines()
    assert line.endswith(MISMATCH) and (result.returncode, result.stdout) == (2, "")


def test_status_shows_an_older_server_over_http():
    class Replay(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(Path(protocol_1.__file__).with_name("status.json").read_bytes())

    with protocol_1.in_thread(HTTPServer(("127.0.0.1", 0), Replay)) as older:
        result = kvtier("status", "--http-port", older.server_port)
    assert (result.returncode, result.stderr) == (0, "")
    assert "stand-in" in result.stdout
