"""An engine's connection to the server. It never waits unless asked to, and never raises."""

import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from kvtier import protocol
from kvtier.errors import UserError
from kvtier.protocol import Message, ProtocolError, ToClient
from kvtier.protocol.wire import Wire

log = logging.getLogger(__name__)

SILENCE_SECONDS = 2.0  # a server that leaves a ping unanswered this long is taken as frozen
RETRY_SECONDS = 0.1
_PING_SECONDS = 0.25
_RETRY_AFTER_REFUSAL_SECONDS = 5.0
_DECODER: msgspec.msgpack.Decoder[ToClient] = msgspec.msgpack.Decoder(ToClient)


class Lost(Message):
    """The connection has ended, and with it all that was opened on it."""


class _OutageLog:
    """Says each thing once for the process, however many connections it has to a server."""

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}  # the last one logged, by the server's path
        self._mutex = threading.Lock()

    def lost(self, path: str, why: str, refused: bool) -> None:
        with self._mutex:
            said = self._reasons.get(path)
            # A refusal is news even in an outage: the server may be back as another release.
            if said is None or (refused and why != said):
                self._reasons[path] = why
                log.warning("kvtier: recomputing without the server at %r: %s", path, why)

    def answered(self, path: str) -> None:
        with self._mutex:
            if self._reasons.pop(path, None) is not None:
                log.warning("kvtier: the server at %r is back", path)


_outages = _OutageLog()


def dial(path: str) -> Wire[ToClient]:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return Wire(sock, _DECODER)


def is_served(path: str) -> bool:
    try:
        dial(path).close()
    except OSError:
        return False
    return True


def wait_for(wire: Wire[ToClient] | None, seconds: float, wakeup_fd: int | None = None) -> None:
    poller = select.poll()
    if wakeup_fd is not None:
        poller.register(wakeup_fd, select.POLLIN)
    if wire is not None:
        poller.register(wire.socket, select.POLLIN | (select.POLLOUT if wire.unsent else 0))
    poller.poll(1000 * seconds)


class Client:
    """Reconnects by itself. Closing gives up all pins, so `before_close` must end all copies."""

    def __init__(
        self, path: str, hello: Message, before_close: Callable[[], None] = lambda: None
    ) -> None:
        self.path = path
        self.wire: Wire[ToClient] | None = None
        self.silent = False
        self._hello = hello
        self._before_close = before_close
        self._retry_at = 0.0
        self._heard_at = 0.0
        self._asked_at: float | None = None
        self._answered = False  # since the start, or the last complaint

    @property
    def usable(self) -> bool:
        return self.wire is not None and not self.silent

    def send(self, message: Message) -> None:
        if self.wire is not None:
            self.wire.send(message)

    def poll(self, expecting: bool = False) -> list[ToClient | Lost]:
        """What has arrived. While `expecting`, it also checks that the server is awake."""
        messages = self._receive(self.wire) if self.wire else []
        now = time.monotonic()
        if self.wire is None:
            self._connect(now)
        elif messages:
            self._heard_at, self._asked_at, self.silent = now, None, False
        elif self._asked_at is not None:
            if now - self._asked_at > SILENCE_SECONDS and not self.silent:
                self.silent = True
                self._complain("it does not answer")
        elif expecting and now - self._heard_at > _PING_SECONDS:
            self._asked_at = now
            self.send(protocol.Ping())
        if not self._answered and messages and self.wire and self._asked_at is None:
            self._answered = True
            _outages.answered(self.path)
        return messages

    def stay_connected(self) -> None:
        """In place of `poll`, for a client that has only its hello to say."""
        self.poll()
        if self.wire is not None:
            self.wire.drop_fd()

    def restart(self, hello: Message) -> None:
        """The next poll connects anew, unless the server has lately refused us."""
        self.close()
        self._hello = hello

    def close(self) -> None:
        self._before_close()
        if self.wire is not None:
            self.wire.close()
        self.wire, self.silent = None, False

    def _connect(self, now: float) -> None:
        if now < self._retry_at:
            return
        try:
            self.wire = dial(self.path)
        except OSError as error:
            self._complain(error.strerror or str(error))
            return
        self._asked_at = now  # the hello asks for a welcome
        self.wire.send(self._hello)

    def _receive(self, wire: Wire[ToClient]) -> list[ToClient | Lost]:
        messages: list[ToClient | Lost] = []
        try:
            wire.flush()
            while data := wire.read():
                for message in wire.parse(data):
                    if isinstance(message, protocol.Refused):
                        raise ProtocolError(f"it refused us: {message.reason}")
                    messages.append(message)
            if not (wire.broken or wire.overflowed):
                return messages
            self._complain("the connection has ended")
        except ProtocolError as error:
            self._complain(str(error), refused=True)
            self._retry_at = time.monotonic() + _RETRY_AFTER_REFUSAL_SECONDS
        self.close()
        # The rest of what came before is void: its slots are no longer ours.
        return [*(each for each in messages if isinstance(each, protocol.Erased)), Lost()]

    def _complain(self, why: str, refused: bool = False) -> None:
        self._answered = False
        _outages.lost(self.path, why, refused)


def ask(path: str, command: protocol.Command, seconds: float = 60) -> Any:
    """Run one command on the server, for the command line."""
    try:
        wire = dial(path)
    except OSError as error:
        raise UserError(
            f"No kvtier server at {path!r} ({error.strerror}). "
            "Start one with `kvtier serve`, or name yours with --socket or --http-port."
        ) from None
    try:
        wire.send(command)
        deadline = time.monotonic() + seconds
        while not wire.broken and time.monotonic() < deadline:
            wait_for(wire, 0.1)
            for message in wire.parse(wire.read()):
                if isinstance(message, protocol.Refused):
                    raise ProtocolError(message.reason)
                if isinstance(message, protocol.Reply):
                    if message.error:
                        raise UserError(message.error)
                    return message.result
    except ProtocolError as error:
        raise UserError(f"Cannot talk to the server at {path!r}: {error}") from None
    finally:
        wire.close()
    raise UserError(f"The server at {path!r} did not answer: see its log, or restart it")
