"""Tickets that have to wait for their first answer, and what wakes each."""

import heapq
import itertools
from collections import OrderedDict, defaultdict

from kvtier.core.index.entry import Entry, Hold
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.requests.ticket import Ticket


class Unanswered(IndexListener):
    def __init__(self) -> None:
        self.woken: OrderedDict[Ticket, None] = OrderedDict()
        self._by_handoff: dict[str, dict[Ticket, None]] = defaultdict(dict)
        self._by_hold: dict[Hold, Ticket] = {}
        self._timers: list[tuple[float, int, Ticket]] = []
        self._timed: dict[Ticket, float] = {}
        self._serials = itertools.count()

    def wake(self, ticket: Ticket) -> None:
        self.woken[ticket] = None

    def wake_at(self, ticket: Ticket, when: float) -> None:
        if self._timed.get(ticket) != when:
            self._timed[ticket] = when
            heapq.heappush(self._timers, (when, next(self._serials), ticket))

    def await_handoff(self, ticket: Ticket) -> None:
        assert ticket.hold is not None
        self._by_handoff[ticket.lookup.awaits][ticket] = None
        self._by_hold[ticket.hold] = ticket

    def handoff_changed(self, name: str) -> None:
        self.woken.update(self._by_handoff.get(name, {}))

    def remove(self, ticket: Ticket) -> None:
        self.woken.pop(ticket, None)
        self._timed.pop(ticket, None)
        if ticket.hold and self._by_hold.pop(ticket.hold, None):
            name = ticket.lookup.awaits
            del self._by_handoff[name][ticket]
            if not self._by_handoff[name]:
                del self._by_handoff[name]

    def take(self, now: float) -> Ticket | None:
        while self._timers and self._timers[0][0] <= now and not self.woken:
            when, _, ticket = heapq.heappop(self._timers)
            if self._timed.get(ticket) == when:
                del self._timed[ticket]
                return ticket
        if self.woken:
            return self.woken.popitem(last=False)[0]
        return None

    def added(self, entry: Entry, mask: int, level: int) -> None:
        holds = entry.position.holds if self._by_hold else None
        if holds:
            tickets = [self._by_hold[hold] for hold in holds.keys() & self._by_hold.keys()]
            self.woken.update(dict.fromkeys(sorted(tickets, key=lambda ticket: ticket.order)))

    def delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        self.added(entry, mask, 0)
