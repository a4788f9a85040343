"""Orders stores, and keeps their blocks from being reused until every worker has copied them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvtier.engine.transfer import ChunkCopy, Store
from kvtier.protocol import MAX_CHUNKS, MAX_OPEN, SKIP
from kvtier.vllm import pieces
from kvtier.vllm.events import Events
from kvtier.vllm.lookups import Lookups
from kvtier.vllm.metadata import Receipts
from kvtier.vllm.track import Track


@dataclass
class _Pending:
    track: Track
    blocks: list[Any]
    chunks: list[tuple[bytes, range]]  # links and their tokens, for the events
    workers_left: int
    failed: bool = False


class Stores:
    def __init__(self, lookups: Lookups, manager: Any, workers: int, events: Events | None) -> None:
        self.pending: dict[int, _Pending] = {}
        self._lookups = lookups
        self._manager = manager
        self._pool = manager.block_pool
        self._workers = workers
        self._events = events
        self._numbers = itertools.count()
        self._orders: list[Store] = []

    def offer(
        self, track: Track, computed: int, states: Iterable[tuple[int, int, int]] = ()
    ) -> None:
        """Store what is new among the first `computed` tokens. `states` are (group, block, end)."""
        lookups, chain, lookup = self._lookups, track.chain, track.lookup
        if not (track.may_store and chain and lookup and lookups.usable):
            return
        geometry, size = lookups.geometry, lookups.geometry.chunk_tokens
        backfill = track.backfill_to and track.found
        tail = lookup.offers and computed >= lookup.tail_end and not track.tail_offered
        nothing_new = computed // size <= track.offered_to // size
        if (nothing_new and not (backfill or tail or states)) or len(self.pending) >= MAX_OPEN:
            return
        prefix_hashes = chain.prefix_hashes(
            min(computed, (MAX_CHUNKS // len(geometry.groups) - 2) * size)
        )
        spans = [range(track.offered_to // size, len(prefix_hashes))]
        track.offered_to = max(track.offered_to, len(prefix_hashes) * size)
        if backfill:
            spans.insert(
                0, range(backfill.stored, min(track.backfill_to // size, len(prefix_hashes)))
            )
            track.backfill_to = 0
        tables = self._manager.get_block_ids(track.request.request_id)
        wanted = [
            piece
            for span in spans
            for piece in pieces.to_store(geometry, prefix_hashes, tables, span)
        ]
        for group, block, end in states:
            if end % size == 0 and 0 < end // size <= len(prefix_hashes):
                wanted.append(
                    pieces.saved_state(geometry, prefix_hashes[: end // size], group, block)
                )
        if tail:
            wanted += pieces.tail(geometry, lookup.prefix_hashes, tables, lookup.tail_end)
            track.tail_offered = True
        if wanted:
            chunks = [
                (prefix_hashes[n], range(n * size, (n + 1) * size)) for span in spans for n in span
            ]
            self._order(track, wanted, chunks)

    def finish(self, track: Track) -> None:
        """The request is about to free its blocks."""
        if not track.open_stores:
            self._lookups.close(track)
            return
        # Freed later than its head, a prefix's tail would also be evicted later.
        tables = self._manager.get_block_ids(track.request.request_id)
        track.held_blocks = self._hold(block for table in tables for block in reversed(table))

    def take_orders(self) -> list[Store]:
        orders, self._orders = self._orders, []
        return orders

    def receive(self, receipts: Receipts) -> None:
        for number, count in receipts.ended.items():
            pending = self.pending[number]
            pending.workers_left -= count
            pending.failed |= number in receipts.failed
            if not pending.workers_left:
                self._end(self.pending.pop(number))

    def _order(
        self, track: Track, wanted: list[ChunkCopy], chunks: list[tuple[bytes, range]]
    ) -> None:
        number = next(self._numbers)
        blocks = self._hold(block for piece in wanted for block in piece.blocks)
        self.pending[number] = _Pending(track, blocks[::-1], chunks, self._workers)
        self._orders.append(Store(number, track.ticket, wanted))
        track.open_stores += 1

    def _hold(self, ids: Iterable[int]) -> list[Any]:
        blocks = [self._pool.blocks[n] for n in ids if n not in (SKIP, pieces.NULL_BLOCK)]
        self._pool.touch(blocks)
        return blocks

    def _end(self, pending: _Pending) -> None:
        track = pending.track
        self._pool.free_blocks(pending.blocks)
        if self._events and not pending.failed and self._lookups.usable:
            for prefix_hash, tokens in pending.chunks:
                self._events.stored(track.request, prefix_hash, tokens)
        track.open_stores -= 1
        if track.finished and not track.open_stores:
            self._pool.free_blocks(track.held_blocks)
            self._lookups.close(track)
