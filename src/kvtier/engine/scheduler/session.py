"""Keeps a ticket open on the server for each request, and its latest result at hand."""

import itertools
import time
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from kvtier import protocol
from kvtier.engine.scheduler import messages
from kvtier.engine.scheduler.client import SchedulerClient
from kvtier.engine.scheduler.forks import Forks
from kvtier.engine.scheduler.interfaces import CacheEvents
from kvtier.engine.scheduler.machines import Machines
from kvtier.engine.scheduler.pauses import Pauses
from kvtier.engine.scheduler.state import KeyStatus, Origin, Phase, RequestState, Ticket
from kvtier.protocol import MAX_CHUNKS, MAX_OPEN, SchedulerHello, Source, keys
from kvtier.protocol.client import Lost
from kvtier.protocol.geometry import Geometry

_FRESH_SECONDS = 0.005
_BLOCKED_FRESH_SECONDS = 0.05  # for a request that the engine asks about in every step


class SessionListener(Protocol):
    def erased(self, erasure: Origin) -> None: ...

    def disconnected(self) -> None: ...


class ServerSession:
    """It outlives its connections: on a new one, it opens every ticket again."""

    def __init__(
        self,
        socket: str,
        hello: SchedulerHello,
        events: CacheEvents | None,
        listener: SessionListener,
    ) -> None:
        self.geometry = Geometry.fit(hello.groups, 1)  # until the server has named its chunk size
        self.forks = Forks()
        self.writes_back = False  # as the server last asked
        self._listener = listener
        self._pauses = Pauses()
        self.machines = Machines(hello) if hello.machines > 1 else None
        self._client = self.machines or SchedulerClient(socket, hello)
        self._hello = hello
        self._salt = keys.digest(hello.namespace)
        self._events = events
        self._welcomed = False
        self._numbers = itertools.count()
        self._open: dict[int, RequestState] = {}
        self._unopened: dict[RequestState, None] = {}  # in order of arrival

    @property
    def usable(self) -> bool:
        return self._welcomed and self._client.usable

    @property
    def namespace(self) -> dict[str, str]:
        return self._hello.namespace

    def new_ticket(self) -> Ticket:
        return Ticket(next(self._numbers))

    def open_ticket(self, state: RequestState) -> None:
        """Now, or at the first poll that can."""
        if self.machines and not (self._open or self._unopened):
            self.machines.call_roll()
        self._unopened[state] = None
        self.poll()

    def poll(self, expecting: bool = False) -> None:
        for message in self._client.poll(expecting):
            self._receive(message)
        if self._unopened and self.usable and len(self._open) < MAX_OPEN:
            self._open_tickets()

    def result_can_come(self, state: RequestState) -> bool:
        has_room = state.ticket.lookup is not None or len(self._open) < MAX_OPEN
        return self._client.usable and has_room

    def look_up(self, state: RequestState, on_device: int, limit: int | None = None) -> None:
        """Plan the request's prefetch, anew if it has been planned before."""
        ticket = state.ticket
        ticket.attempts += 1
        ticket.asked_tokens = state.request.tokens
        ticket.result = None
        ticket.lookup = lookup = messages.lookup_for(state, self.geometry, on_device)
        if limit is not None:
            lookup.limit = limit
        self._ask(ticket, lookup)
        if self.geometry.has_windows:
            self.forks.add(state.request.id, lookup.prefix_hashes)

    def refresh(self, state: RequestState, on_device: int) -> None:
        """The server tells of a hit's growth only now and then, unless it is asked."""
        ticket, lookup, result = state.ticket, state.ticket.lookup, state.ticket.result
        if lookup is None or result is None or result.ready == len(lookup.prefix_hashes):
            return
        start = max(lookup.start, on_device // self.geometry.chunk_tokens)
        fresh = _BLOCKED_FRESH_SECONDS if state.load.is_repeat else _FRESH_SECONDS
        if start > lookup.start or time.monotonic() > ticket.asked_at + fresh:
            lookup.start = start
            self._ask(ticket, protocol.Refresh(ticket.number, start))

    def pause_for_reply(self, state: RequestState) -> None:
        ticket, client = state.ticket, self._client
        if isinstance(client, Machines):  # their answers come with a step's results
            return

        def wait(seconds: float) -> None:
            client.wait(seconds)
            self.poll()

        self._pauses.pause(wait, lambda: not (ticket.reply_is_due and self.usable))
        ticket.reply_is_due = False

    def report_start(
        self, state: RequestState, tokens: dict[Source, int], declined: int, saved: float
    ) -> None:
        ticket = state.ticket
        ticket.asked_tokens = 0
        if ticket.number in self._open:
            self._client.send(protocol.Started(ticket.number, tokens, declined, saved))

    def send(self, message: protocol.Stalled | protocol.OnDevice | protocol.OffDevice) -> None:
        if self.usable:
            self._client.send(message)

    @property
    def awaits_places(self) -> bool:
        return self._events is not None and self._events.awaits_answer and self.usable

    def announce(self, state: RequestState, positions: Sequence[int]) -> None:
        """The request has used or stored these chunks, which are in order."""
        hasher, size = state.ticket.hasher, self.geometry.chunk_tokens
        if not (self._events and positions and hasher and state.access and self.usable):
            return
        hashes = hasher.prefix_hashes((positions[-1] + 1) * size)[:MAX_CHUNKS]
        chunks = {hashes[at]: at for at in positions if at < len(hashes)}
        if watch := self._events.used(state.request, chunks, size):
            self._client.send(watch)

    def retain(self, state: RequestState, tokens: int) -> None:
        """It has ended with KV for so many tokens."""
        for message in messages.hints_at_end(state, tokens):
            self._client.send(message)

    def close_ticket(self, state: RequestState) -> None:
        number = state.ticket.number
        self._unopened.pop(state, None)
        self.forks.remove(state.request.id)
        if number in self._open:
            del self._open[number]
            completed = state.phase is Phase.COMPLETED
            output = state.request.output_tokens
            self._client.send(protocol.Close(number, output, completed, state.stop))

    def change_namespace(self, namespace: dict[str, str]) -> None:
        self._hello = replace(self._hello, namespace=namespace)
        self._salt = keys.digest(namespace)
        self._client.restart(self._hello)
        self._forget_connection()
        self.poll()

    def close(self) -> None:
        self._client.close()

    def _ask(self, ticket: Ticket, question: protocol.Lookup | protocol.Refresh) -> None:
        ticket.asked_at, ticket.reply_is_due = time.monotonic(), True
        self._client.send(question)

    def _receive(self, message: protocol.ToClient | Lost) -> None:
        match message:
            case protocol.LookupResult() if message.ticket in self._open:
                self.writes_back = message.write_back
                ticket = self._open[message.ticket].ticket
                if message.attempt == ticket.attempts:
                    ticket.result, ticket.reply_is_due = message, False
            case protocol.NoNews() if message.ticket in self._open:
                self._open[message.ticket].ticket.reply_is_due = False
            case protocol.Welcome():
                self.geometry = Geometry.fit(self._hello.groups, message.chunk_size)
                self._welcomed = True
            case protocol.Located() if self._events:
                self._events.located(message)
            case protocol.Erased():
                self._listener.erased(Origin(message.tenant, message.at))
            case Lost():
                self._forget_connection()

    def _open_tickets(self) -> None:
        for state in list(self._unopened):
            if len(self._open) == MAX_OPEN:
                return
            if state.adapter is None or not state.adapter.pending:
                self._open_now(state)

    def _open_now(self, state: RequestState) -> None:
        ticket, salt = state.ticket, self._salt
        if state.adapter is not None:
            digest = state.adapter.digest
            if digest is None:
                ticket.keys = KeyStatus.UNKNOWN_ADAPTER
            else:
                salt += digest
        ticket.hasher = state.request.hasher(salt, self.geometry.chunk_tokens)
        ticket.openings += 1
        del self._unopened[state]
        self._open[ticket.number] = state
        self.look_up(state, state.request.tokens_on_device() if messages.wants_hit(state) else 0)
        if ticket.openings == 1:
            for message in messages.hints_at_arrival(state):
                self._client.send(message)

    def _forget_connection(self) -> None:
        """The next server may have another chunk size, and has none of our tickets."""
        self._welcomed = self.writes_back = False
        self._listener.disconnected()
        if self._events:
            self._events.disconnected()
        for state in self._open.values():
            state.ticket.hasher = state.ticket.lookup = state.ticket.result = None
        states = [*self._open.values(), *self._unopened]
        self._unopened = {state: None for state in states if not state.finished}
        self._open.clear()
