"""Passes the messages of each connection to the cache."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec

from kvtier import protocol
from kvtier.errors import UserError
from kvtier.protocol import MAX_CONNECTIONS, Message, ProtocolError, ToServer
from kvtier.protocol.wire import Wire
from kvtier.server.node import Node
from kvtier.server.repeats import DropRepeats

log = logging.getLogger(__name__)
log.addFilter(DropRepeats())  # a refused engine retries on each of its connections

DECODER: msgspec.msgpack.Decoder[ToServer] = msgspec.msgpack.Decoder(ToServer)
RunCommand = Callable[[protocol.Command], Awaitable[Any]]
_numbers = itertools.count()


def accept(node: Node, run_command: RunCommand, sock: socket.socket) -> None:
    connection = Connection(next(_numbers), sock, node, run_command)
    if len(node.peers) > MAX_CONNECTIONS:
        connection.refuse(f"more than {MAX_CONNECTIONS} connections")


class Connection:
    def __init__(self, peer: int, sock: socket.socket, node: Node, run_command: RunCommand) -> None:
        self._peer = peer
        self._node = node
        self._run_command = run_command
        self._wire = Wire(sock, DECODER, node.pool.fd)
        self._loop = asyncio.get_running_loop()
        self._refused = False
        self._command: asyncio.Task[None] | None = None
        self._inbox: Iterator[ToServer] | None = None  # what has been read and not yet handled
        self._has_turn = False
        node.peers[peer] = self.send
        self._loop.add_reader(sock, self._on_readable)

    def send(self, message: Message) -> None:
        if self._refused or self._peer not in self._node.peers:
            return
        self._wire.send(message)
        if self._wire.overflowed:
            self._loop.call_soon(self.refuse, "it does not read its messages")
        elif self._wire.unsent:
            self._loop.add_writer(self._wire.socket, self._flush)

    def refuse(self, reason: str) -> None:
        if self._refused or self._peer not in self._node.peers:
            return
        log.warning("Refused a client: %s", reason)
        self._wire.send(protocol.Refused(reason))
        self._refused = True
        if self._node.cache.holds_pins(self._peer):
            # It may be copying right now. Its slots stay its own until it hangs up.
            with contextlib.suppress(OSError):
                self._wire.socket.shutdown(socket.SHUT_WR)
        else:
            self._close()

    def _on_readable(self) -> None:
        if not self._has_turn:
            self._has_turn = True
            self._node.add_inbox(self._take_turn)

    def _take_turn(self) -> bool:
        """Read, or handle one message that has been read. False if there was none left."""
        if self._inbox is None:
            self._read()
        self._has_turn = self._handle_one()
        return self._has_turn

    def _read(self) -> None:
        if self._peer not in self._node.peers:
            return
        data = self._wire.read()
        self._wire.drop_fd()
        if self._wire.broken:
            self._close()
        elif not self._refused:
            self._inbox = self._wire.parse(data)

    def _handle_one(self) -> bool:
        try:
            message = next(self._inbox, None) if self._inbox and not self._refused else None
            if message is not None:
                self._handle(message)
                return True
        except ProtocolError as error:
            self.refuse(str(error))
        self._inbox = None
        return False

    def _handle(self, message: ToServer) -> None:
        node = self._node
        if isinstance(message, protocol.Ping):
            self.send(protocol.Pong())
        elif isinstance(message, protocol.Command):
            if self._command is not None and not self._command.done():
                raise ProtocolError("a second command before the first has been answered")
            self._command = self._loop.create_task(self._answer(message))
        else:
            if isinstance(message, protocol.Hello):
                config = node.cache.config
                sizes = config.pool_bytes, config.segment_bytes, config.chunk_size
                self.send(protocol.Welcome(node.pool.generation, *sizes))
            node.cache.handle(self._peer, message, node.clock.now())

    async def _answer(self, command: protocol.Command) -> None:
        try:
            self.send(protocol.Reply(await self._run_command(command)))
        except UserError as error:
            self.send(protocol.Reply(error=str(error)))

    def _flush(self) -> None:
        self._wire.flush()
        if not self._wire.unsent:
            self._loop.remove_writer(self._wire.socket)

    def _close(self) -> None:
        self._loop.remove_reader(self._wire.socket)
        self._loop.remove_writer(self._wire.socket)
        self._wire.close()
        self._refused = True
        self._node.cache.disconnect(self._peer, self._node.clock.now())
        del self._node.peers[self._peer]
        self._node.last_hang_up = time.monotonic()
        self._node.step_soon()
