"""Keeps a ticket open on the server for each request, and its latest answer at hand."""

from typing import Any

from msgspec.structs import replace

from kvtier import protocol
from kvtier.protocol import MAX_CHUNKS, MAX_OPEN, SchedulerHello, keys
from kvtier.protocol.client import Lost
from kvtier.protocol.geometry import Geometry
from kvtier.vllm import compat
from kvtier.vllm.chain import Chain, fingerprint
from kvtier.vllm.connection import Connection
from kvtier.vllm.events import Events
from kvtier.vllm.namespace import new_epoch
from kvtier.vllm.track import Track


class Lookups:
    def __init__(
        self,
        socket: str,
        hello: SchedulerHello,
        manager: Any,
        hash_tokens: int,
        lookahead: int,
        events: Events,
    ) -> None:
        self.connection = Connection(socket, hello)
        self.geometry = Geometry.fit(hello.groups, 1)  # until the server has named its chunk size
        self._hello = hello
        self._salt = keys.digest(hello.namespace)
        self._manager = manager
        self._hash_tokens = hash_tokens
        self._lookahead = lookahead
        self._events = events
        self._welcomed = False
        self._open: dict[int, Track] = {}
        self._unopened: dict[Track, None] = {}  # in order of arrival

    @property
    def usable(self) -> bool:
        return self._welcomed and self.connection.usable

    def add(self, track: Track) -> None:
        self._unopened[track] = None
        self.poll()

    def poll(self, expecting: bool = False) -> None:
        for message in self.connection.poll(expecting):
            match message:
                case protocol.LookupResult() if track := self._open.get(message.ticket):
                    if message.attempt == track.attempts:
                        track.found = message
                case protocol.Welcome():
                    self.geometry = Geometry.fit(self._hello.groups, message.chunk_size)
                    self._welcomed = True
                case protocol.Removed():
                    self._events.removed(message.prefix_hashes)
                case Lost():
                    self._forget_connection()
        if self._unopened and self.usable and len(self._open) < MAX_OPEN:
            self._open_tickets()

    def answer_coming(self, track: Track) -> bool:
        return self.connection.usable and (track.lookup is not None or len(self._open) < MAX_OPEN)

    def ask(self, track: Track, on_device: int) -> None:
        """Plan the request's prefetch, anew if it has been planned before."""
        request, geometry, handoff = track.request, self.geometry, track.handoff
        assert track.chain is not None
        most_chunks = MAX_CHUNKS // len(geometry.groups) - 1
        prefix_hashes = track.chain.prefix_hashes(
            min(request.num_tokens, most_chunks * geometry.chunk_tokens)
        )
        # A prefiller's offer outlives a preemption. A decoder has had its hand-off by then.
        handing = (handoff.offers or (handoff.awaits and not track.counted)) and len(
            prefix_hashes
        ) < most_chunks
        tailed = (
            track.chain.with_tail(handoff.offers or handoff.awaits, handoff.end) if handing else []
        )
        # vLLM must compute the last token. Only full attention can go on from within a chunk.
        limit = request.num_tokens - (not geometry.all_full_attention)
        if handoff.offers and tailed:
            limit = handoff.end - 1  # its own tail does not exist yet
        track.attempts += 1
        track.found, track.asked_for = None, request.num_tokens
        track.lookup = protocol.Lookup(
            track.ticket,
            tailed or prefix_hashes,
            start=on_device // geometry.chunk_tokens,
            limit=limit if track.may_load and not track.running else 0,
            priority=request.priority,
            request_id=request.request_id[:512],
            prompt_tokens=request.num_prompt_tokens,
            fingerprint=fingerprint(request) if prefix_hashes else b"",
            tail_end=handoff.end if tailed else 0,
            offers=handoff.offers if tailed else "",
            awaits=handoff.awaits if tailed else "",
            attempt=track.attempts,
        )
        self.connection.send(track.lookup)

    def tell(self, track: Track, message: protocol.Message) -> None:
        if track.ticket in self._open:
            self.connection.send(message)

    def close(self, track: Track) -> None:
        outputs = track.request.num_output_tokens
        self.tell(track, protocol.Close(track.ticket, outputs, track.completed))
        self._open.pop(track.ticket, None)
        self._unopened.pop(track, None)

    def begin_private_epoch(self) -> None:
        namespace = self._hello.namespace | {"epoch": new_epoch()}
        self._hello, self._salt = replace(self._hello, namespace=namespace), keys.digest(namespace)
        self.connection.restart(self._hello)
        self.poll()

    def _open_tickets(self) -> None:
        for track in list(self._unopened):
            if len(self._open) == MAX_OPEN or (track.adapter and track.adapter.pending):
                continue
            adapter = track.adapter.identity if track.adapter else b""
            if adapter is None:
                track.may_load = track.may_store = False
            sizes = self.geometry.chunk_tokens, self._hash_tokens, self._lookahead
            track.chain = Chain(track.request, self._salt + (adapter or b""), *sizes)
            del self._unopened[track]
            self._open[track.ticket] = track
            waiting = track.may_load and not track.running
            self.ask(track, compat.tokens_on_device(self._manager, track.request) if waiting else 0)

    def _forget_connection(self) -> None:
        """The next server may have another chunk size, and has none of our tickets."""
        self._welcomed = False
        self._events.all_removed()
        for track in self._open.values():
            track.chain = track.lookup = track.found = None
            track.backfill_to = track.offered_to
        tracks = [*self._open.values(), *self._unopened]
        self._unopened = {track: None for track in tracks if not track.finished}
        self._open.clear()
