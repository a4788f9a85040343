"""What the socket and the HTTP routes refuse, and who may use them."""

import os
import random
import resource
import socket
import stat
from contextlib import ExitStack, suppress

import msgspec
import pytest
from aiohttp.test_utils import make_mocked_request

from kvtier import protocol
from kvtier.protocol.client import Client, ask
from kvtier.protocol.wire import GREETING, LENGTH, MAGIC, Parser, frame
from kvtier.server.http import _refusal
from tests.support.servers import files, flush, load, request, store, until

HELLO = GREETING.pack(MAGIC, protocol.VERSION)
SCHEDULER = protocol.SchedulerHello("e", "e", "m", "kv_both", {}, (), 1)
WORKER = protocol.WorkerHello("e", 0, ())


def frames(*messages):
    return HELLO + b"".join(map(frame, messages))


def refusal(path, data, once_answered=()):
    """A server does not wait to give its reason to a client that is behind with its reading."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(str(path))
        parser, messages = Parser(msgspec.msgpack.Decoder(protocol.ToClient)), []
        if once_answered:
            sock.sendall(frames(*once_answered))
        while len(messages) < len(once_answered):
            received = sock.recv(1 << 16)
            assert received
            messages += parser.feed(received)
        with suppress(ConnectionError):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
        with suppress(ConnectionError):
            while received := sock.recv(1 << 16):
                messages += parser.feed(received)
    return "".join(message.reason for message in messages if type(message) is protocol.Refused)


@pytest.mark.fault(13)
def test_bad_clients_are_refused_with_a_reason_and_the_server_lives(lab):
    server = lab.server()
    store(engine := lab.engine(), "a", 4)
    for data, reason in [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (GREETING.pack(MAGIC, 99), f"version 99 against version {protocol.VERSION}"),
        (HELLO + LENGTH.pack(protocol.MAX_FRAME_BYTES + 1), "is over"),
        (HELLO + LENGTH.pack(100) + random.Random(0).randbytes(100), "bad frame"),
        (frames(protocol.Close(1)), "must be a hello"),
        (frames(SCHEDULER, SCHEDULER), "a second hello"),
        (frames(SCHEDULER, protocol.End(1)), "not a scheduler's"),
        (frames(SCHEDULER, protocol.Lookup(1, [b"../../etc/passwd/"])), "bad frame"),
        (frames(SCHEDULER, protocol.Lookup(1, [bytes(16)] * (protocol.MAX_CHUNKS + 1))), "length"),
        (frames(WORKER, protocol.Copied(1, 1)), "more chunks copied"),
        (frames(WORKER, protocol.Load(1, 1, [protocol.ChunkKey(0, bytes(16), 1)])), "a group"),
    ]:
        assert reason in refusal(lab.socket, data)
    *allowed, one_more = (protocol.Lookup(n, []) for n in range(protocol.MAX_OPEN + 1))
    assert "open tickets" in refusal(lab.socket, frame(one_more), [SCHEDULER, *allowed])
    assert refusal(lab.socket, frames(SCHEDULER)[:-3]) == ""
    assert load(engine, "a", 4) == 4
    until(lambda: server.status()["tickets"] == 0)
    assert "Traceback" not in server.log.read_text()


def test_connections_past_the_limit_are_refused_until_one_ends(lab):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lab.server()
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        for _ in range(protocol.MAX_CONNECTIONS):
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(str(lab.socket))
            sock.recv(GREETING.size)
        assert "connections" in refusal(lab.socket, HELLO)
    until(lambda: not refusal(lab.socket, HELLO))
    assert ask(str(lab.socket), protocol.Command("status"))["pins"] == 0


@pytest.mark.fault(5)
def test_an_engine_that_starts_first_finds_the_server_later(lab):
    client = Client(str(lab.socket), SCHEDULER)
    assert (client.poll(), client.usable) == ([], False)
    lab.server()
    until(lambda: any(isinstance(message, protocol.Welcome) for message in client.poll()))
    client.close()


@pytest.mark.parametrize("shared", [False, True])
def test_the_socket_and_the_files_are_for_the_owner_or_the_group_alone(lab, shared):
    group = 4242 if os.geteuid() == 0 else os.getegid()
    server = lab.server("--disk", lab.disk, *["--group", group] * shared)
    store(lab.engine(), "a", 1)
    flush(server)
    (file,) = files(lab.disk)
    found = [path.stat() for path in (lab.socket, file, *file.parents[:3])]
    modes = [0o660] * 2 + [0o2770] * 3 if shared else [0o600] * 2 + [0o700] * 3
    assert [stat.S_IMODE(info.st_mode) for info in found] == modes
    assert {info.st_gid for info in found} == {group if shared else os.getegid()}


@pytest.mark.fault(13)
def test_with_a_token_only_health_and_metrics_are_open(lab):
    server = lab.server("--http-token", "sesame")
    for method, path in [("GET", "/status"), ("GET", "/requests/x"), ("POST", "/clear")]:
        assert request(server, method, path)[0] == 401
        assert request(server, method, path, Authorization="Bearer s\xe9same")[0] == 401
    assert [request(server, "GET", path)[0] for path in ("/health", "/metrics")] == [200, 200]
    code, body = request(server, "GET", "/status", Authorization="Bearer sesame")
    assert code == 200 and "sesame" not in body + server.log.read_text()


@pytest.mark.fault(13)
def test_off_loopback_a_token_is_required():
    plain = make_mocked_request("GET", "/status", {"Host": "localhost"})
    assert _refusal(plain, None, local=True) is None
    assert _refusal(plain, None, local=False).status == 403


@pytest.mark.fault(13)
def test_neither_a_web_page_nor_a_slip_clears_the_cache(lab):
    server = lab.server()
    store(engine := lab.engine(), "a", 2)
    assert server.status()["settings"]["http_host"] == "127.0.0.1"
    for code, method, path, extra in [
        (403, "POST", "/clear", {"Origin": "https://page.example"}),
        (403, "POST", "/clear", {"Sec_Fetch_Site": "cross-site"}),
        (403, "POST", "/clear", {"Host": "rebound.example"}),
        (405, "GET", "/clear", {}),
        (400, "POST", "/clear?teir=disk", {}),
        (400, "POST", "/clear?tier=disc", {}),
        (400, "POST", "/clear?tier=remote", {}),
        (400, "POST", "/clear", {"body": '{"tier": "disk"}'}),
        (404, "GET", "/requests/..%2F..%2Fetc%2Fpasswd", {}),
        (404, "GET", "/requests/(%FF%00", {}),
    ]:
        assert request(server, method, path, **extra)[0] == code, (path, extra)
    assert load(engine, "a", 2) == 2
    assert request(server, "POST", "/clear")[0] == 200
    assert load(engine, "a", 2) == 0


def test_any_name_survives_as_a_label_of_the_metrics(lab):
    name = 'a "quoted\\" name\nkvtier_pins 7 é'
    server = lab.server("--instance-id", name)
    lab.engine(name=name)
    metrics = server.metrics()
    assert metrics.by("kvtier_engine_ready", "engine") == {name: 1}
    assert metrics.by("kvtier_pins", "instance_id") == {name: 0}
