"""Erasure, the age limit and live settings on a real server."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from kvtier.protocol import SKIP
from kvtier.protocol.keys import tenant_id
from kvtier.tools.harness.stand_in import hashes_of
from tests.support.servers import (
    FILE_BYTES,
    files,
    flush,
    kv_of,
    kvtier,
    load,
    request,
    store,
    until,
)

SALT = "c2VjcmV0+c2FsdA/=="


def wait_for_files(lab, count):
    """A file that is still being written has a temporary name."""
    until(lambda: [path.suffix != ".tmp" for path in files(lab.disk)] == [True] * count)


def as_tenant(engine, salt, call, chunks=8):
    engine.salt = salt
    return call(engine, f"prompt of {salt}", chunks)


def pool_of(server):
    links = Path(f"/proc/{server.pid}/fd").iterdir()
    return next(link for link in links if "kvtier-pool" in os.readlink(link)).read_bytes()


@pytest.mark.fault(25)
@pytest.mark.parametrize("way", ["flag", "input", "flag over HTTP", "query", "body"])
def test_an_erased_tenant_is_gone_across_a_kill(lab, way):
    server, engine = lab.server("--disk", lab.disk), lab.engine()
    for salt in (None, "other", SALT):
        as_tenant(engine, salt, store)
    flush(server)
    secret = kv_of(engine, f"prompt of {SALT}")[0, 0].tobytes()
    assert secret in pool_of(server)
    if way in ("query", "body"):
        target = "/clear?tenant=c2VjcmV0%2Bc2FsdA%2F%3D%3D" if way == "query" else "/clear"
        body = json.dumps({"tenant": SALT}) if way == "body" else None
        code, said = request(server, "POST", target, body)
        assert (code, json.loads(said)["freed_bytes"]["disk"]) == (200, 8 * FILE_BYTES)
    else:
        where = (
            ("--http-port", server.url.rpartition(":")[2])
            if "HTTP" in way
            else ("--socket", lab.socket)
        )
        said = kvtier(
            "clear", "--tenant", "-" if way == "input" else SALT, *where, input=f"{SALT}\r\n"
        ).stdout
    assert tenant_id(SALT).hex() in said and secret not in pool_of(server)
    shown = said + json.dumps(server.status()) + server.metrics().text + server.log.read_text()
    server.kill()
    assert "c2VjcmV0" not in shown and len(files(lab.disk)) == 16
    lab.server("--disk", lab.disk)
    engine = lab.engine()
    assert [as_tenant(engine, salt, load) for salt in (None, "other", SALT)] == [8, 8, 0]


def test_files_that_only_an_earlier_server_knew_of_are_erased(lab):
    server, engine = lab.server("--disk", lab.disk), lab.engine()
    as_tenant(engine, SALT, store)
    flush(server)
    server.kill()
    server = lab.server("--disk", lab.disk)
    assert server.status()["tenants"][tenant_id(SALT).hex()]["used_bytes"]["disk"] == 8 * FILE_BYTES
    assert request(server, "POST", "/clear", json.dumps({"tenant": SALT}))[0] == 200
    assert not files(lab.disk)


def test_an_erasure_fails_if_a_disk_is_missing(lab):
    (lab.folder / "file").touch()
    server = lab.server("--disk", lab.disk, "--disk", lab.folder / "file/disk")
    code, said = request(server, "POST", "/clear?tenant=a")
    assert code == 400 and "a disk is away" in said


def test_a_slip_erases_nothing_and_shows_no_salt(lab):
    server, engine = lab.server(), lab.engine()
    as_tenant(engine, SALT, store)
    for target, body in [
        ("/clear?tenant=", None),
        (f"/clear?tenant={SALT}", None),
        ("/clear?c2VjcmV0c2FsdA", None),
        ("/clear?salt=a", None),
        (f"/clear?tenant={tenant_id(SALT).hex()}", None),
        ("/clear?tenant=a&tenant=b", None),
        ("/clear?tenant=a&tier=ram", None),
        ("/clear", SALT),
        ("/clear", json.dumps({"salt": SALT})),
        ("/clear", '{"tenant": null}'),
    ]:
        code, said = request(server, "POST", target, body)
        assert code == 400 and "c2VjcmV0" not in said, target
    for words in (["--tenant", ""], ["--tenant", "a "], ["--tenant", "a", "--tier", "ram"]):
        assert kvtier("clear", "--socket", lab.socket, *words).returncode == 2
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as raw:
        raw.sendall(b"POST /clear?tenant=c2VjcmV0 c2FsdA HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b" 400 " in raw.recv(100)
    assert as_tenant(engine, SALT, load) == 8 and "c2VjcmV0" not in server.log.read_text()


@pytest.mark.fault(26)
def test_files_keep_their_age_across_a_restart(lab):
    flags = ("--disk", lab.disk, "--max-age", "1h")
    server, engine = lab.server(*flags), lab.engine()
    for name in ("old", "young"):
        store(engine, name, 4)
    flush(server)
    server.kill()
    for path in files(lab.disk):
        is_old = any(path.name.startswith(each.hex()) for each in hashes_of("old", 4))
        os.utime(path, (0, time.time() - (3601 if is_old else 3000)))
    lab.server(*flags)
    engine = lab.engine()
    assert [load(engine, name, 4) for name in ("old", "young")] == [0, 4]
    wait_for_files(lab, 4)


@pytest.mark.fault(26)
def test_a_stopped_server_serves_nothing_that_has_aged_meanwhile(lab):
    server, engine = lab.server("--disk", lab.disk, "--max-age", "1.5s"), lab.engine()
    store(engine, "prompt", 4)
    os.kill(server.pid, signal.SIGSTOP)
    time.sleep(1.6)
    os.kill(server.pid, signal.SIGCONT)
    assert load(engine, "prompt", 4) == 0
    until(lambda: not files(lab.disk) and not any(pool_of(server)))


def test_limits_change_without_a_restart(lab):
    server, engine = lab.server("--disk", lab.disk, "--disk-size", "10MB"), lab.engine()
    for salt in ("a", "b"):
        as_tenant(engine, salt, store, 20)
    flush(server)

    def change(*words):
        return kvtier("set", "--socket", lab.socket, *words)

    assert (
        change("--disk-quota", f"{tenant_id('a').hex().upper()}={5 * FILE_BYTES}B").returncode == 0
    )
    wait_for_files(lab, 25)
    code, said = request(
        server, "POST", "/settings", json.dumps({"disk-size": f"{10 * FILE_BYTES}B"})
    )
    assert (code, json.loads(said)["disk_size"]) == (200, "205 kB")
    wait_for_files(lab, 10)
    assert 'disk_quota = "none"' in change("--disk-size", "1 gb", "--disk-quota", "None").stdout
    as_tenant(engine, "a", store, 30)
    wait_for_files(lab, 35)

    before = server.status()["settings"]
    refusal = change("--disk-size", "2GB", "--ram-quota", f"{SALT}=1GB").stderr
    assert "never its salt" in refusal and "c2VjcmV0" not in refusal
    assert "needs a restart" in request(server, "POST", "/settings", '{"ram": "1GB"}')[1]
    assert server.status()["settings"] == before


def test_a_server_that_no_engine_has_joined_says_so(lab):
    server = lab.server()
    assert "\nkvtier_engines 0.0\n" in server.metrics().text
    assert "No engine is connected" in kvtier("status", "--socket", lab.socket).stdout


@pytest.mark.parametrize(
    ("given", "in_the_engine"),
    [
        ("resp_1a2b", "resp_1a2b_0-0123abcd"),
        ("my id", "chatcmpl-my id-0123abcd"),
        ("my-id", "2_cmpl-my-id-0-0123abcd"),
    ],
)
def test_explain_finds_a_request_by_the_clients_id(lab, given, in_the_engine):
    lab.server()
    lab.engine().look_up(hashes_of("prompt", 1), in_the_engine)
    assert kvtier("explain", given, "--socket", lab.socket).returncode == 0
    assert kvtier("explain", given[:-1], "--socket", lab.socket).returncode == 2


def test_a_launch_is_told_of_a_limit_that_its_server_does_not_have(lab):
    lab.server("--ram-quota", "1MB")
    flags = ("--socket", lab.socket, "--max-age", "1h", "--ram-quota", "1MB")
    said = kvtier("run", *flags, "--", "true").stderr
    assert "max_age is not applied" in said and "ram_quota" not in said


def test_a_chunk_carries_nothing_of_its_slots_last_owner(lab):
    server = lab.server("--disk", lab.disk, ram="16KiB")
    first = lab.engine()
    first.kv[:] = 0xAA
    assert first.store(hashes_of("first", 1)) == 1
    flush(server)
    second = lab.engine(page_bytes=3500)  # so that its slot has padding
    second.kv[:] = 0x55
    assert second.store(hashes_of("second", 1), blocks=[0, SKIP]) == 1
    wait_for_files(lab, 2)
    (path,) = (each for each in files(lab.disk) if each.name.endswith(".14000"))
    assert set(path.read_bytes()[4096:]) == {0, 0x55}
