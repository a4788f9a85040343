"""Tells the server what the device holds, and gives it back before the device evicts it."""

import math
import time
from itertools import groupby

from kvtier import protocol
from kvtier.engine.scheduler import block_tables
from kvtier.engine.scheduler.interfaces import DeviceBlocks
from kvtier.engine.scheduler.residents import Resident, Residents
from kvtier.engine.scheduler.session import ServerSession
from kvtier.engine.scheduler.state import Access, RequestState
from kvtier.engine.scheduler.stores import Stores
from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol import MAX_CHUNKS

_LONGEST_WAIT_SECONDS = 0.5
_WAIT_SHARE = 1 / 4  # of the time that a load saves


class WriteBack:
    """It is only ever asked for by an engine with one group of full attention."""

    def __init__(self, session: ServerSession, stores: Stores, blocks: DeviceBlocks) -> None:
        self.residents = Residents(blocks)
        self._session = session
        self._stores = stores
        self._blocks = blocks
        self._busy = 0  # blocks that are being written back
        self._loading: dict[RequestState, int] = {}  # blocks
        self._waiting: dict[RequestState, float] = {}  # until when

    def must_wait(self, state: RequestState, tokens: int, saved_seconds: float) -> bool:
        """Whether the load of so many tokens would now evict what has not been written back."""
        if not (self.residents and self._stores.are_possible):
            return False
        count, now = self._blocks_for(tokens), time.monotonic()
        deadline = now + min(_LONGEST_WAIT_SECONDS, saved_seconds * _WAIT_SHARE)
        if now >= self._waiting.get(state, deadline):
            return False
        if not self.residents.is_any_among_next(count):
            return False
        self._order(self.residents.take_next(count - self._busy, self._busy))
        if self._busy:
            self._waiting.setdefault(state, deadline)
        return self._busy > 0

    def load_ordered(self, state: RequestState, tokens: int) -> None:
        self._loading[state] = self._blocks_for(tokens)
        self.residents.note_taken(self._loading[state])

    def request_started(self, state: RequestState, cached: int, on_device: int) -> None:
        self.request_left(state)
        self.residents.note_need(self._blocks_for(state.request.tokens - on_device))
        hasher, geometry = state.ticket.hasher, self._session.geometry
        if hasher is not None and self._session.writes_back:
            hashes = hasher.prefix_hashes(min(cached, state.hints.store_tokens))[:MAX_CHUNKS]
            places = [(position, 0) for position in range(len(hashes))]
            tables = state.request.block_tables()
            self.stored(state, block_tables.to_store(geometry, hashes, tables, places))

    def request_left(self, state: RequestState) -> None:
        """It has stopped waiting, or has given its blocks up."""
        self._waiting.pop(state, None)
        if self._loading.pop(state, 0) or state.finished:
            self.residents.look_again()

    def stored(self, state: RequestState, chunks: list[ChunkCopy]) -> None:
        if not (self._session.writes_back and state.may(Access.STORE)):
            return
        whole = [chunk for chunk in chunks if not chunk.transient]
        prefix_hashes = self.residents.add(whole, state.origin)
        self.report_losses()
        if prefix_hashes:
            self._session.send(protocol.OnDevice(state.ticket.number, prefix_hashes))

    def end_step(self, tokens: int) -> None:
        """The step computes so many."""
        self.residents.note_taken(self._blocks_for(tokens))
        if self.residents and self._stores.are_possible:
            self._order(self.residents.take_due(self._busy, sum(self._loading.values())))
        self.report_losses()

    def report_losses(self) -> None:
        self.residents.forget_evicted()
        lost = self.residents.lost
        while lost:
            self._session.send(protocol.OffDevice(lost[:MAX_CHUNKS]))
            del lost[:MAX_CHUNKS]

    def _order(self, residents: list[Resident]) -> None:
        for origin, run in groupby(residents, key=lambda resident: resident.origin):
            chunks = [resident.chunk for resident in run][::-1]  # heads first, as in any store
            self._busy += sum(len(chunk.blocks) for chunk in chunks)
            self._stores.write_back(chunks, origin, self._ended)

    def _ended(self, chunks: list[ChunkCopy]) -> None:
        blocks = [block for chunk in chunks for block in chunk.blocks]
        self._busy -= len(blocks)
        self._blocks.evict_first(blocks[::-1])  # releasing them has made them the newest
        # A request may have hit them meanwhile.
        self.residents.lost += [each.prefix_hash for each in chunks if each not in self.residents]
        self.residents.look_again()

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self._session.geometry.block_tokens)
