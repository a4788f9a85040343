"""A hit is loaded when SGLang would otherwise begin to compute it.

Its prefetch into RAM has run since the request arrived. Device slots are taken only now, when there
is room for the whole request, so no load evicts another's and no hit is lost in the queue.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvtier.sglang import compat
from kvtier.sglang.compat import Slots, Turn, Verdict
from kvtier.sglang.leader import Decision, Leader, LoadOrder
from kvtier.sglang.ranks import Ranks
from kvtier.sglang.transfers import Transfers

_STEPS_BETWEEN_HANG_CHECKS = 64


class _Running(NamedTuple):
    order: LoadOrder
    rest: int  # the tokens that its request will take beside those


class Loads:
    """It is in the same state on every rank. Only the first has a `leader`."""

    def __init__(
        self, engine: compat.Engine, ranks: Ranks, leader: Leader | None, transfers: Transfers
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._leader = leader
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

    def consider(self, turn: Turn) -> Verdict:
        awaited = self.awaited
        if awaited and turn.seats <= len(awaited):
            return Verdict.STOP
        decision = self._decide(turn)
        if decision.waits or (decision.order and self._begin(turn, decision.order)):
            return Verdict.SKIP
        if turn.is_chunked and any(_would_be_held_up(each.order, turn) for each in awaited):
            return Verdict.STOP
        return Verdict.ADMIT

    def offer(self) -> list[int]:
        """The pages of the load that is beginning."""
        assert self._beginning is not None
        return [self._beginning[1].tokens // self._engine.page_tokens]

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
        if self._running and not self._steps % _STEPS_BETWEEN_HANG_CHECKS:
            self._give_up_if_hung()

    def _decide(self, turn: Turn) -> Decision:
        request, window = turn.request, self._engine.pools[-1].window
        lacks_a_page = request.prefix_len + self._engine.page_tokens <= compat.most_cached(request)
        if not lacks_a_page or request in self._running or (window and window >= turn.window_room):
            return Decision()
        leader = self._leader
        return self._ranks.from_first(lambda: leader.decide(request) if leader else Decision())

    def _begin(self, turn: Turn, order: LoadOrder) -> bool:
        request = turn.request
        self._running[request] = load = _Running(order, turn.tokens - order.tokens)
        self._beginning = request.prefix_len, order
        self._engine.begin_load(request)
        self._beginning = None
        if not self._engine.is_loading(request):
            self._end(request)
            return False
        turn.reserve(load.rest)
        return True

    def _end(self, request: Any) -> None:
        del self._running[request]
        if self._leader:
            self._leader.load_ended(request, self._engine.has_loaded(request))

    def _give_up_if_hung(self) -> None:
        if any(self._ranks.gather(self._transfers.has_hung)):
            for request, load in self._running.items():
                self._engine.give_up_load(request)
                self._running[request] = load._replace(rest=0)


def _would_be_held_up(order: LoadOrder, turn: Turn) -> bool:
    """SGLang admits nobody during a chunked prefill. Only a slow load can afford to wait for one,
    and only for one that takes less than computing its own tokens would have."""
    return order.is_in_ram or turn.tokens > order.tokens
