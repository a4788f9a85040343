"""An engine that speaks the protocol and copies nothing: the server never sees a copy anyway."""

import itertools
import os
import select
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvtier import protocol
from kvtier.errors import UserError
from kvtier.protocol import ToClient, keys
from kvtier.protocol.client import dial
from kvtier.protocol.geometry import Group
from kvtier.protocol.wire import Wire, frame
from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.bench.empty_files import CHUNK_BYTES

_TIMEOUT_SECONDS = 300.0

Prompt = list[bytes]  # a prefix hash for each position


def shard_ids(tp: int) -> list[bytes]:
    return [keys.shard_id({"tp": tp, "rank": rank}) for rank in range(tp)]


@dataclass
class Ticket:
    number: int
    prompt: Prompt
    sent: float
    answer_seconds: float = 0  # until the first answer; 0 while there is none
    waited: bool = False  # the first answer's hit was not all in RAM
    hit: int = 0  # by the latest answer


class WireEngine:
    """A scheduler's connection and one for each shard. It runs one transfer at a time."""

    def __init__(self, socket: Path, tp: int) -> None:
        self.tp = tp
        self.command_running = False
        self._numbers = itertools.count(1)
        self._requests: dict[int, Ticket] = {}
        self._unanswered = 0  # hellos, first lookups and pings
        self._job_chunks = 0
        self._granted: dict[Wire[ToClient], int] = {}
        self._copying: set[Wire[ToClient]] = set()
        self._poller = select.poll()
        self._wires: dict[int, Wire[ToClient]] = {}

        name = f"tp{tp}-{os.urandom(4).hex()}"
        groups = (Group(CHUNK_TOKENS),)
        hello = protocol.SchedulerHello(name, name, "stand-in", "kv_both", {}, groups, tp)
        self._scheduler = self._connect(socket, hello)
        self._workers = []
        for rank, shard_id in enumerate(shard_ids(tp)):
            shard = protocol.GroupShard(shard_id, CHUNK_BYTES)
            self._workers.append(self._connect(socket, protocol.WorkerHello(name, rank, (shard,))))
        self._wait_for_answers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for wire in self._wires.values():
            wire.close()

    def look_up(self, prompts: list[Prompt]) -> list[Ticket]:
        """Sends them in one burst, and returns when each has an answer."""
        requests = []
        for prompt in prompts:
            ticket, tokens = next(self._numbers), len(prompt) * CHUNK_TOKENS + 1
            self._requests[ticket] = Ticket(ticket, prompt, time.perf_counter())
            requests.append(self._requests[ticket])
            self._scheduler.send(protocol.Lookup(ticket, prompt, prompt_tokens=tokens))
        self._unanswered += len(prompts)
        self._wait_for_answers()
        return requests

    def serve(self, request: Ticket) -> int:
        """Loads the hit and ends the request. Returns the positions that every shard got."""
        loaded = self._transfer(protocol.Load, request, request.hit)
        computed = (len(request.prompt) - loaded) * CHUNK_TOKENS + 1
        tokens: dict[protocol.Source, int] = {"disk": loaded * CHUNK_TOKENS, "computed": computed}
        self._scheduler.send(protocol.Started(request.number, tokens))
        self.close(request)
        return loaded

    def store(self, prompt: Prompt) -> int:
        """A request whose prompt is new. Returns the positions that every shard stored."""
        [request] = self.look_up([prompt])
        if request.hit:
            raise UserError(f"A prompt that was never stored hit {request.hit} chunks")
        computed = len(prompt) * CHUNK_TOKENS + 1
        self._scheduler.send(protocol.Started(request.number, {"computed": computed}))
        stored = self._transfer(protocol.Store, request, len(prompt))
        self.close(request)
        return stored

    def close(self, *requests: Ticket) -> None:
        """Returns when the server has read this, so that its cost falls on no later request."""
        for request in requests:
            del self._requests[request.number]
            # In one write with the ping, which then costs the server no step of its own.
            self._scheduler.unsent += frame(protocol.Close(request.number))
        self._scheduler.send(protocol.Ping())
        self._unanswered += 1
        self._wait_for_answers()

    def begin_clear(self) -> None:
        self.command_running = True
        self._scheduler.send(protocol.Command("clear"))

    def _connect(self, socket: Path, hello: protocol.Hello) -> Wire[ToClient]:
        wire = dial(str(socket))
        self._wires[wire.socket.fileno()] = wire
        wire.send(hello)
        self._unanswered += 1
        return wire

    def _transfer(self, kind: type[protocol.Transfer], request: Ticket, positions: int) -> int:
        if not positions:
            return 0
        chunks, parent = [], None
        for prefix_hash in request.prompt[:positions]:
            chunks.append(protocol.ChunkKey(0, prefix_hash, 1, parent))
            parent = prefix_hash
        transfer = kind(next(self._numbers), request.number, chunks)
        self._job_chunks = positions
        self._granted = dict.fromkeys(self._workers, 0)
        self._copying = set(self._workers)
        for worker in self._workers:
            worker.send(transfer)
        self._wait_until(lambda: not self._copying)
        return min(self._granted.values())

    def _wait_for_answers(self) -> None:
        self._wait_until(lambda: not self._unanswered)

    def _wait_until(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not done():
            if time.monotonic() > deadline:
                raise UserError(f"The server left a request open for {_TIMEOUT_SECONDS:g} s")
            for fd, wire in self._wires.items():
                self._poller.register(fd, select.POLLIN | (select.POLLOUT if wire.unsent else 0))
            for fd, _ in self._poller.poll(1000):
                self._receive(self._wires[fd])

    def _receive(self, wire: Wire[ToClient]) -> None:
        wire.flush()
        for message in wire.parse(wire.read()):
            self._handle(wire, message)
        wire.drop_fd()
        if wire.broken:
            raise UserError("The server ended a connection")

    def _handle(self, wire: Wire[ToClient], message: ToClient) -> None:
        match message:
            case protocol.Welcome() | protocol.Pong():
                self._unanswered -= 1
            case protocol.LookupResult() if message.ticket in self._requests:
                request = self._requests[message.ticket]
                if not request.answer_seconds:
                    request.answer_seconds = time.perf_counter() - request.sent
                    request.waited = message.ready < message.hit
                    self._unanswered -= 1
                request.hit = message.hit
            case protocol.Grant():
                wire.send(protocol.Copied(message.job, len(message.offsets)))
                self._granted[wire] += len(message.offsets)
                if self._granted[wire] == self._job_chunks:
                    self._end_job(wire, message.job)
            case protocol.Fail():
                self._end_job(wire, message.job)
            case protocol.Reply():
                if message.error:
                    raise UserError(f"The clear failed: {message.error}")
                self.command_running = False
            case protocol.Refused():
                raise UserError(f"The server refused a connection: {message.reason}")

    def _end_job(self, worker: Wire[ToClient], job: int) -> None:
        worker.send(protocol.End(job))
        self._copying.discard(worker)
