"""Messages over a Unix socket that never blocks.

Each side first sends a greeting with its protocol version. The server's carries the pool's file
descriptor. Frames follow: a 32-bit length and that much MessagePack. The greeting's form never
changes, so that any two releases can name each other's version.
"""

import os
import socket
import struct
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from kvtier.protocol.messages import MAX_FRAME_BYTES, VERSION, Message, ProtocolError

GREETING = struct.Struct("<6sH")
LENGTH = struct.Struct("<I")
MAGIC = b"kvtier"
READY = "ready"  # what an embedded server prints for the process that started it
_MAX_UNSENT_BYTES = 4 * MAX_FRAME_BYTES
_READ_BYTES = 1 << 16
_encode = msgspec.msgpack.Encoder().encode

Incoming = TypeVar("Incoming")


def frame(message: Message) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


class Parser(Generic[Incoming]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[Incoming]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()
        self._greeted = False

    def feed(self, data: bytes) -> Iterator[Incoming]:
        buffer = self._buffer
        buffer += data
        if not self._greeted:
            if len(buffer) < GREETING.size:
                return
            self._check_greeting(*GREETING.unpack_from(buffer))
            del buffer[: GREETING.size]
            self._greeted = True
        while len(buffer) >= LENGTH.size:
            (length,) = LENGTH.unpack_from(buffer)
            if length > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {length} bytes is over {MAX_FRAME_BYTES}")
            end = LENGTH.size + length
            if len(buffer) < end:
                return
            body = buffer[LENGTH.size : end]
            del buffer[:end]
            try:
                message = self._decoder.decode(body)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise ProtocolError(f"bad frame: {str(error)[:200]!r}") from None
            yield message

    @staticmethod
    def _check_greeting(magic: bytes, version: int) -> None:
        if magic != MAGIC:
            raise ProtocolError("the other side does not speak kvtier's protocol")
        if version != VERSION:
            age = "an older" if version < VERSION else "a newer"
            raise ProtocolError(
                f"it is {age} kvtier, with protocol version {version} against version {VERSION} "
                "here: install the same release on both sides"
            )


class Wire(Generic[Incoming]):
    """One end of a connection. `broken` is set once the other end has gone."""

    def __init__(
        self,
        sock: socket.socket,
        decoder: msgspec.msgpack.Decoder[Incoming],
        share_fd: int | None = None,
    ) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.unsent = bytearray()
        self.broken = False
        self.received_fd: int | None = None
        self._parser = Parser(decoder)
        shared = [] if share_fd is None else [share_fd]
        try:
            socket.send_fds(sock, [GREETING.pack(MAGIC, VERSION)], shared)
        except OSError:
            self.broken = True

    @property
    def overflowed(self) -> bool:
        return len(self.unsent) > _MAX_UNSENT_BYTES

    def send(self, message: Message) -> None:
        if not self.overflowed:
            self.unsent += frame(message)
        self.flush()

    def flush(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # the next read tells whether the other end has gone

    def read(self) -> bytes:
        """The bytes that have arrived, or some of them."""
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, _READ_BYTES, 1)
        except BlockingIOError:
            return b""
        except OSError:
            data, fds = b"", []
        for fd in fds:
            self.drop_fd()
            os.set_inheritable(fd, False)
            self.received_fd = fd
        self.broken |= not data
        return data

    def parse(self, data: bytes) -> Iterator[Incoming]:
        return self._parser.feed(data)

    def drop_fd(self) -> None:
        """An open descriptor would keep a dead server's pool in memory."""
        if self.received_fd is not None:
            os.close(self.received_fd)
            self.received_fd = None

    def close(self) -> None:
        self.drop_fd()
        self.socket.close()
