"""Starts the private server that engines use when they are given no socket."""

import contextlib
import fcntl
import hashlib
import os
import select
import socket
import subprocess
import sys

import msgspec

from kvtier.errors import UserError
from kvtier.protocol.client import is_served
from kvtier.protocol.wire import READY
from kvtier.settings import Settings
from kvtier.settings.foreign import default_server
from kvtier.settings.paths import runtime_socket

PRIVATE_PREFIX = "private-"  # of the sockets that kvtier names itself
_GREETING_SECONDS = 5.0


def with_default_server(settings: Settings) -> Settings:
    """With the socket of a running `kvtier server`, if LMCache's connector would have joined it."""
    path = default_server.socket_for(settings)
    return msgspec.structs.replace(settings, socket=path) if path and is_served(path) else settings


def with_socket(settings: Settings, launch: str) -> Settings:
    """Name the private server. Launches with the same disk share it, as they must."""
    settings = with_default_server(settings)
    if settings.socket is not None:
        return settings
    name = hashlib.sha256(os.fsencode(":".join(settings.disk) or launch)).hexdigest()[:16]
    autostart = settings.autostart is not False
    path = runtime_socket(PRIVATE_PREFIX + name) if autostart else runtime_socket()
    return msgspec.structs.replace(settings, socket=path, autostart=autostart)


def ensure_server(settings: Settings) -> socket.socket:
    """Start the server unless it runs. It lives at least as long as the returned connection."""
    assert settings.socket is not None
    try:
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            return connect(settings.socket)  # its folder need not be ours to write to
        os.makedirs(os.path.dirname(settings.socket), mode=0o755, exist_ok=True)
        with open(f"{settings.socket}.start", "a") as election:
            fcntl.flock(election, fcntl.LOCK_EX)
            try:
                return connect(settings.socket)
            except (FileNotFoundError, ConnectionError):
                _spawn(settings)
                return connect(settings.socket)
    except OSError as error:
        raise UserError(
            f"Cannot start a server at {settings.socket!r}: {error.strerror}. Set another socket."
        ) from None


def connect(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(_GREETING_SECONDS)
        sock.connect(path)
        sock.recv(64)  # the greeting: left unread, its descriptor would keep the pool alive
    except TimeoutError:
        pass
    except OSError:
        sock.close()
        raise
    return sock


def _spawn(settings: Settings) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "kvtier.server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    ) as process:
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(msgspec.json.encode(settings))
        process.stdin.close()
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        if not poller.poll(1000 * min(settings.start_timeout, 86400)):
            raise UserError(
                f"The kvtier server was not ready in {settings.start_timeout:g} s: "
                "raise start_timeout, or lower ram"
            )
        outcome = process.stdout.readline().decode(errors="replace").strip()
    if outcome != READY:
        raise UserError(outcome or "The kvtier server ended as it started: see the log above")
