"""Orders stores, and keeps their blocks from being reused until every worker has copied them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvtier.engine.scheduler import block_tables
from kvtier.engine.scheduler.block_tables import NULL_BLOCK, SavedState
from kvtier.engine.scheduler.checkpoints import Checkpoints
from kvtier.engine.scheduler.interfaces import DeviceBlocks, PrefixHasher
from kvtier.engine.scheduler.session import ServerSession
from kvtier.engine.scheduler.state import Access, Origin, Phase, RequestState, TailStatus
from kvtier.engine.transfer import ChunkCopy, Store
from kvtier.protocol import MAX_CHUNKS, MAX_OPEN, SKIP

_NO_TICKET = 1 << 48


@dataclass
class _PendingStore:
    state: RequestState | None  # None for a write-back
    blocks: list[int]
    on_end: Callable[[], None]
    workers_left: int


class Stores:
    def __init__(self, session: ServerSession, blocks: DeviceBlocks, workers: int) -> None:
        self.pending: dict[int, _PendingStore] = {}  # by job
        self.on_stored: Callable[[RequestState, list[ChunkCopy]], None] = lambda *_: None
        self._session = session
        self._blocks = blocks
        self._workers = workers
        self._numbers = itertools.count()
        self._new: list[Store] = []

    @property
    def will_free_blocks(self) -> bool:
        """Whether a store holds blocks that its request has given up."""
        states = (store.state for store in self.pending.values())
        return any(state is None or state.phase is not Phase.RUNNING for state in states)

    @property
    def are_possible(self) -> bool:
        return self._session.usable and len(self.pending) < MAX_OPEN

    def request_started(self, state: RequestState, cached: int, loaded: bool) -> None:
        """The server may lack some of what the request found cached, unless it was `loaded`."""
        store = state.store
        store.ordered_to = store.backfill_to = cached
        store.windows_to = cached // self._session.geometry.chunk_tokens if loaded else 0
        store.opening = state.ticket.openings
        self._session.announce(state, range(cached // self._session.geometry.chunk_tokens))

    def order(self, state: RequestState, computed: int, saved: Sequence[SavedState] = ()) -> None:
        """Store what is new among the first `computed` tokens."""
        ticket, store, geometry = state.ticket, state.store, self._session.geometry
        if ticket.hasher is None or ticket.lookup is None:
            return
        if not (self.are_possible and state.may(Access.STORE)):
            return
        if store.opening != ticket.openings:  # a new server may lack all that came before
            store.opening = ticket.openings
            store.backfill_to, store.windows_to = store.ordered_to, 0
            self._session.announce(state, range(store.ordered_to // geometry.chunk_tokens))
        size, computed = geometry.chunk_tokens, min(computed, state.hints.store_tokens)
        has_new_chunk = computed // size > store.ordered_to // size
        backfill_due = store.backfill_to > 0 and ticket.result is not None
        windows_due = geometry.has_windows and computed // size > store.windows_to
        tail_due = _is_tail_due(state, computed)
        if not (has_new_chunk or backfill_due or windows_due or tail_due or saved):
            return

        most_chunks = MAX_CHUNKS // len(geometry.groups) - 2
        prefix_hashes = ticket.hasher.prefix_hashes(min(computed, most_chunks * size))
        positions = _take_positions(state, len(prefix_hashes), size)
        tables = state.request.block_tables()
        places = itertools.product(positions, geometry.full_groups)
        chunks = block_tables.to_store(geometry, prefix_hashes, tables, places)
        if geometry.has_windows:
            checkpoints = Checkpoints(state, geometry)
            chunks += checkpoints.windows(prefix_hashes, tables, store.windows_to)
            chunks += checkpoints.states(prefix_hashes, saved)
            store.windows_to = len(prefix_hashes)
        if tail_due:
            lookup = ticket.lookup
            chunks += block_tables.tail(geometry, lookup.prefix_hashes, tables, lookup.tail_end)
            store.tail = TailStatus.ORDERED
        if chunks:
            store.pending += 1
            ended = functools.partial(self._end, state, ticket.hasher, chunks, positions)
            self._add(
                state, Store(next(self._numbers), ticket.number, chunks, *state.origin), ended
            )

    def write_back(
        self, chunks: list[ChunkCopy], origin: Origin, on_end: Callable[[list[ChunkCopy]], None]
    ) -> None:
        """Store chunks that are in the device's cache, though no request has them."""
        store = Store(next(self._numbers), _NO_TICKET, chunks, *origin, is_write_back=True)
        self._add(None, store, lambda: on_end(chunks))

    def take_new(self) -> list[Store]:
        stores, self._new = self._new, []
        return stores

    def reported(self, job: int, workers: int) -> None:
        """So many more workers have ended this store, whether or not they copied all of it."""
        store = self.pending[job]
        store.workers_left -= workers
        if not store.workers_left:
            del self.pending[job]
            self._blocks.release(store.blocks)
            store.on_end()

    def request_finished(self, state: RequestState) -> None:
        """It is about to free its blocks. Its ticket closes after its last store."""
        if not state.store.pending:
            self._session.close_ticket(state)
            return
        # Freed later than its head, a prefix's tail would also be evicted later.
        for table in state.request.block_tables():
            state.store.held_blocks += self._hold(reversed(table))

    def _add(self, state: RequestState | None, store: Store, on_end: Callable[[], None]) -> None:
        blocks = self._hold(block for chunk in store.chunks for block in chunk.blocks)
        self.pending[store.job] = _PendingStore(state, blocks[::-1], on_end, self._workers)
        self._new.append(store)

    def _hold(self, blocks: Iterable[int]) -> list[int]:
        held = [block for block in blocks if block not in (SKIP, NULL_BLOCK)]
        self._blocks.hold(held)
        return held

    def _end(
        self,
        state: RequestState,
        hasher: PrefixHasher,
        chunks: list[ChunkCopy],
        positions: list[int],
    ) -> None:
        if hasher is state.ticket.hasher:  # or its keys are of an earlier connection
            self.on_stored(state, chunks)
            self._session.announce(state, positions)  # even a failed store may have left some
        state.store.pending -= 1
        if state.finished and not state.store.pending:
            self._blocks.release(state.store.held_blocks)
            self._session.close_ticket(state)


def _is_tail_due(state: RequestState, computed: int) -> bool:
    lookup = state.ticket.lookup
    if lookup is None or not lookup.offers:
        return False
    return computed >= lookup.tail_end and state.store.tail is TailStatus.UNSTORED


def _take_positions(state: RequestState, whole_chunks: int, chunk_tokens: int) -> list[int]:
    """The chunks to store: those that were cached but that the server lacks, then the new."""
    store, result = state.store, state.ticket.result
    positions: list[int] = []
    if store.backfill_to and result is not None:
        positions += range(result.stored, min(store.backfill_to // chunk_tokens, whole_chunks))
        store.backfill_to = 0
    positions += range(store.ordered_to // chunk_tokens, whole_chunks)
    store.ordered_to = max(store.ordered_to, whole_chunks * chunk_tokens)
    return positions
