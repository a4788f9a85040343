"""Keeps a private server running for as long as the engine does, and leaves any other alone.

The socket of a `kvtier serve` is free while that restarts. A private server that took it then
would lock the real one out. So each process that has joined one holds a lock that says so, and
no process of this user starts a server on that socket until they have all ended.
"""

import contextlib
import enum
import fcntl
import hashlib
import json
import logging
import os
import socket
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvtier.engine.autostart import PRIVATE_PREFIX, connect, ensure_server
from kvtier.errors import UserError
from kvtier.protocol import Command
from kvtier.protocol.client import ask
from kvtier.settings import Settings, describe
from kvtier.settings.fields import QUOTA_FIELDS
from kvtier.settings.paths import runtime_directory

log = logging.getLogger(__name__)

_PAUSE_SECONDS = (0.5, 2.0, 10.0, 60.0)  # before each try, so that the old pool is unmapped
_ANSWER_SECONDS = 5.0
_LIMITS = ("ram", "disk", "disk_size", "remote", "max_age", *QUOTA_FIELDS)


class ServerKind(enum.Enum):
    PRIVATE = enum.auto()  # an engine started it, and any engine that shares it restarts it
    STANDALONE = enum.auto()  # `kvtier serve`: engines wait for it
    UNKNOWN = enum.auto()  # it has not said, so it is not ours to replace


class Attachment(NamedTuple):
    kind: ServerKind
    connection: socket.socket | None = None  # keeps a private server alive
    joined_lock: BinaryIO | None = None  # keeps private servers off a standalone one's socket

    def keep_across_exec(self) -> None:
        for held in (self.connection, self.joined_lock):
            if held is not None:
                os.set_inheritable(held.fileno(), True)

    def close(self) -> None:
        for held in (self.connection, self.joined_lock):
            if held is not None:
                held.close()


def attach(settings: Settings, last_seen: ServerKind | None = None) -> Attachment:
    """Join the server at the socket. If there is none, start one unless another is expected."""
    path = settings.socket
    assert path is not None
    if Path(path).name.startswith(PRIVATE_PREFIX) and last_seen is None:
        last_seen = ServerKind.PRIVATE
    try:
        connection = connect(path)
    except OSError:
        if _is_joined(path):
            log.warning("kvtier: %s", waiting_notice(path))
            return Attachment(ServerKind.STANDALONE, joined_lock=_lock_as_joined(path))
        if last_seen is ServerKind.UNKNOWN:
            return Attachment(ServerKind.UNKNOWN)
        connection = ensure_server(settings)
        last_seen = ServerKind.PRIVATE
    kind = _ask_kind(path) or last_seen or ServerKind.UNKNOWN
    if kind is ServerKind.STANDALONE:
        connection.close()
        return Attachment(kind, joined_lock=_lock_as_joined(path))
    return Attachment(kind, connection)


def waiting_notice(path: str) -> str:
    return (
        f"waiting for `kvtier serve` to come back at {path!r}, as running engines do. "
        "For a private server, set another socket."
    )


def unapplied_limits(settings: Settings) -> list[str]:
    """A server that was running already goes by its own tiers, and its own promises to tenants."""
    ours = {name: value for name, value in describe(settings).items() if name in _LIMITS}
    if not ours or settings.socket is None:
        return []
    try:
        theirs = ask(settings.socket, Command("status"), _ANSWER_SECONDS)["settings"]
    except UserError:
        theirs = {}
    names = [name for name in ours if json.dumps(theirs.get(name)) != json.dumps(ours[name])]
    return [f"{name} is not applied: give it to the server that this joins" for name in names]


class EmbeddedServer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._attachment = attach(settings)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="kvtier-server", daemon=True).start()

    @property
    def kind(self) -> ServerKind:
        return self._attachment.kind

    def close(self) -> None:
        self._closed.set()
        _, connection, joined_lock = self._attachment
        if joined_lock is not None:
            joined_lock.close()
        if connection is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # wakes the thread, which closes it

    def _watch(self) -> None:
        failures = 0
        while self.kind is not ServerKind.STANDALONE:
            if self.kind is ServerKind.PRIVATE:
                self._wait_for_its_end()
            if self._closed.wait(_PAUSE_SECONDS[min(failures, len(_PAUSE_SECONDS) - 1)]):
                break
            if self._attach_again():
                failures = 0
            else:
                failures += 1
        self._closed.wait()
        self._attachment.close()

    def _wait_for_its_end(self) -> None:
        connection = self._attachment.connection
        assert connection is not None
        with contextlib.suppress(OSError):
            connection.settimeout(None)
            while not self._closed.is_set() and connection.recv(64):
                pass

    def _attach_again(self) -> bool:
        previous = self._attachment
        try:
            self._attachment = attach(self._settings, previous.kind)
        except UserError as error:
            log.warning("kvtier: cannot restart the server yet. %s", error)
            return False
        previous.close()
        return self.kind is not ServerKind.UNKNOWN


def _ask_kind(path: str) -> ServerKind | None:
    try:
        status = ask(path, Command("status"), _ANSWER_SECONDS)
    except UserError:
        return None
    return ServerKind.PRIVATE if status["settings"].get("autostart") else ServerKind.STANDALONE


def _joined_file(path: str) -> Path:
    """Not beside the socket: that folder may be another user's, or go when its server stops."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    return runtime_directory() / f"{name}.joined"


def _lock_as_joined(path: str) -> BinaryIO | None:
    """An engine that has nowhere to write still joins. It only cannot tell the others."""
    try:
        file = _joined_file(path).open("ab")
    except (OSError, UserError):
        return None
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _is_joined(path: str) -> bool:
    try:
        joined = _joined_file(path)
        with open(joined.with_name("joined.test"), "ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # or two tests would take each other for an engine
            with joined.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (OSError, UserError):
        return False
    return False
