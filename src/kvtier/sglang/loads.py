"""A hit is loaded when SGLang would otherwise begin to compute it.

Its prefetch into RAM has run since the request arrived. Device slots are taken only now, when there
is room for the whole request, so no load evicts another's and no hit is lost in the queue.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvtier.sglang.compat import requests
from kvtier.sglang.compat.engine import Engine, Slots
from kvtier.sglang.compat.hooks import Candidate, Verdict
from kvtier.sglang.first_rank import Decision, FirstRank, LoadOrder
from kvtier.sglang.ranks import Ranks
from kvtier.sglang.transfers import Transfers

_STEPS_BETWEEN_HANG_CHECKS = 64


class _Running(NamedTuple):
    order: LoadOrder
    rest: int  # the tokens that its request will take beside those


class Loads:
    """It is in the same state on every rank. Only the first is given `first_rank`."""

    def __init__(
        self, engine: Engine, ranks: Ranks, first_rank: FirstRank | None, transfers: Transfers
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._first_rank = first_rank
        self._transfers = transfers
        self._running: dict[Any, _Running] = {}  # by request
        self._beginning: tuple[int, LoadOrder] | None = None  # from which token
        self._steps = 0

    @property
    def awaited(self) -> list[_Running]:
        """Those whose requests have neither ended nor gone on without them."""
        running = self._running.items()
        return [load for request, load in running if self._engine.is_load_wanted(request)]

    @property
    def will_free_slots(self) -> bool:
        return any(load.rest for load in self._running.values())

    def consider(self, candidate: Candidate) -> Verdict:
        awaited = self.awaited
        if awaited and candidate.seats <= len(awaited):
            return Verdict.STOP
        decision = self._decide(candidate)
        if decision.waits or (decision.order and self._begin(candidate, decision.order)):
            return Verdict.SKIP
        if any(_would_be_held_up(each.order, candidate) for each in awaited):
            return Verdict.STOP
        return Verdict.ADMIT

    @property
    def beginning_pages(self) -> int:
        """Of the load that is beginning, which is the only hit that SGLang asks for."""
        assert self._beginning is not None
        _, order = self._beginning
        return order.tokens // self._engine.page_tokens

    def copy(self, indices: Sequence[Any]) -> Future[bool]:
        """Into these slots of each pool. A window has only the last ones."""
        assert self._beginning is not None
        start, order = self._beginning
        slots = [Slots(start + order.tokens - len(each), each) for each in indices]
        return self._transfers.submit(order.load, slots)

    def take_ended(self) -> None:
        """SGLang has just put those that every rank has finished into its tree."""
        for request in [each for each in self._running if not self._engine.is_loading(each)]:
            self._end(request)
        self._steps += 1
        if self._running and self._steps % _STEPS_BETWEEN_HANG_CHECKS == 0:
            self._give_up_if_hung()

    def _decide(self, candidate: Candidate) -> Decision:
        request, window = candidate.request, self._engine.pools[-1].window
        most_cached = requests.most_cached(request)
        lacks_a_page = request.prefix_len + self._engine.page_tokens <= most_cached
        has_room = not window or window < candidate.window_room
        if request in self._running or not (lacks_a_page and has_room):
            return Decision()
        first = self._first_rank
        return self._ranks.from_first(lambda: first.decide(request) if first else Decision())

    def _begin(self, candidate: Candidate, order: LoadOrder) -> bool:
        request = candidate.request
        self._running[request] = load = _Running(order, candidate.tokens - order.tokens)
        self._beginning = request.prefix_len, order
        self._engine.begin_load(request)
        self._beginning = None
        if not self._engine.is_loading(request):
            self._end(request)
            return False
        candidate.reserve(load.rest)
        return True

    def _end(self, request: Any) -> None:
        del self._running[request]
        if self._first_rank:
            self._first_rank.load_ended(request, self._engine.has_loaded(request))

    def _give_up_if_hung(self) -> None:
        if any(self._ranks.gather(self._transfers.has_hung)):
            for request, load in self._running.items():
                self._engine.give_up_load(request)
                self._running[request] = load._replace(rest=0)


def _would_be_held_up(order: LoadOrder, candidate: Candidate) -> bool:
    """SGLang admits nobody during a chunked prefill. Only a slow load can afford to wait for one,
    and only for one that takes less than computing its own tokens would have."""
    return candidate.is_chunked and (order.is_in_ram or candidate.tokens > order.tokens)
