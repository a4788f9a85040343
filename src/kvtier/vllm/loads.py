"""Decides how much of a request's prefix is loaded, and orders the load."""

import itertools
from collections.abc import Iterator

from kvtier.engine.transfer import Load
from kvtier.protocol import Lookup, LookupResult
from kvtier.vllm import pieces
from kvtier.vllm.lookups import Lookups
from kvtier.vllm.pace import Pace
from kvtier.vllm.track import Offer, Track


class Loads:
    def __init__(self, lookups: Lookups, pace: Pace) -> None:
        self.under_way: set[str] = set()
        self._lookups = lookups
        self._pace = pace
        self._numbers: Iterator[int] = itertools.count()
        self._orders: dict[str, Load] = {}

    def offer(self, track: Track, local: int, others: int) -> int | None:
        """How many tokens beyond the device's own to load. None until the server has answered."""
        lookups, request = self._lookups, track.request
        track.offer, track.running = None, False
        if track.loaded or not track.may_load or not lookups.answer_coming(track):
            return 0
        geometry, lookup, found = lookups.geometry, track.lookup, track.found
        whole = request.num_tokens // geometry.chunk_tokens * geometry.chunk_tokens
        if not track.handoff.end and min(whole, request.num_tokens - 1) <= local:
            return 0
        if lookup is None:
            return None
        if track.asked_for != request.num_tokens or (
            found and self._outdated(lookup, found, local)
        ):
            lookups.ask(track, local)
            return None
        if found is None:
            return None

        def tokens(chunks: int) -> int:
            tail = lookup.tail_end if chunks == len(lookup.prefix_hashes) else 0
            return min(tail or chunks * geometry.chunk_tokens, request.num_tokens - 1)

        end, ready = tokens(found.hit), max(local, tokens(found.ready))
        track.declined = end > ready and not self._pace.worth_waiting(
            found.wait, end - ready, others
        )
        end = ready if track.declined else end
        if end <= local:
            return 0
        track.offer = Offer(
            geometry, lookup.prefix_hashes, None if lookup.awaits else found.tiers, local, end
        )
        return end - local

    def order(self, track: Track, tables: pieces.Tables) -> None:
        """vLLM has taken the latest offer, and has allocated its blocks."""
        assert track.offer is not None
        geometry, prefix_hashes, _, start, end = track.offer
        wanted = pieces.to_load(geometry, prefix_hashes, tables, start, end)
        request_id, patience = track.request.request_id, self._pace.patience(end - start)
        self._orders[request_id] = Load(next(self._numbers), track.ticket, wanted, patience)
        self.under_way.add(request_id)
        track.loaded = True

    def take_orders(self) -> dict[str, Load]:
        orders, self._orders = self._orders, {}
        return orders

    def _outdated(self, lookup: Lookup, found: LookupResult, local: int) -> bool:
        """Whether the device has lost chunks that the answer counted on."""
        geometry = self._lookups.geometry
        counted_on = found.floor if geometry.all_full_attention else lookup.start
        return local // geometry.chunk_tokens < counted_on
