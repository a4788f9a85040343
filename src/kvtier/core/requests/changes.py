"""Which answers have become untrue. Only the tickets that hold a changed entry are touched."""

from itertools import islice

from kvtier.core.index.entry import Entry, Hold
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.requests.ticket import Ticket, TicketState

_GAINS_PER_TICK = 32
_HOLDS_PER_TICK = 1024  # most are no longer a waiting ticket's
_HOLDS_PER_SLICE = 20_000
_HOLDS_PER_ENTRY = 20  # what an entry costs in time beside its holds


class Changes(IndexListener):
    """Collects the answered tickets whose prefixes have changed, once for each tick.

    All losses are told. Good news only makes a load look cheaper, so it is told to a few at a time.
    """

    def __init__(self) -> None:
        self.everything_changed = False
        self._entries: dict[Entry, bool] = {}  # since the last tick, and whether they lost chunks
        self._due_entries: dict[Entry, bool] = {}
        self._losers: dict[Hold, None] = {}
        self._gainers: dict[Hold, None] = {}
        self._due_gainers: list[Hold] = []

    def added(self, entry: Entry, mask: int, level: int) -> None:
        if entry.position.holds:
            self._entries.setdefault(entry.position, False)

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        self.delayed(entry, mask, reason)

    def delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        if entry.position.holds:
            self._entries[entry.position] = True

    def all_changed(self) -> None:
        self.everything_changed = True

    def lost(self, hold: Hold) -> None:
        self._losers[hold] = None

    def tick(self, first_in_queue: list[Hold]) -> None:
        """The first in the queue are told too: the reads before theirs have gone on."""
        if not self._due_entries:
            self._due_entries, self._entries = self._entries, {}
        self.collect()
        if self._due_gainers:
            return
        self._due_gainers = list(first_in_queue)
        for hold in list(islice(self._gainers, _HOLDS_PER_TICK)):
            if len(self._due_gainers) >= len(first_in_queue) + _GAINS_PER_TICK:
                break
            del self._gainers[hold]
            if _waiting_owner(hold):
                self._due_gainers.append(hold)
        self._due_gainers.reverse()

    def collect(self) -> bool:
        """Turn a slice of the changed entries into their holders. True if there are more."""
        work = 0
        while self._due_entries and work < _HOLDS_PER_SLICE:
            entry, lost = self._due_entries.popitem()
            holds = entry.holds or {}
            (self._losers if lost else self._gainers).update(holds)
            work += _HOLDS_PER_ENTRY + len(holds)
        return bool(self._due_entries)

    def take(self) -> tuple[Ticket, bool] | None:
        """The next ticket to match again, and whether it has lost anything."""
        while self._losers:
            hold, _ = self._losers.popitem()
            if ticket := _waiting_owner(hold):
                return ticket, True
        while self._due_gainers:
            if ticket := _waiting_owner(self._due_gainers.pop()):
                return ticket, False
        return None


def _waiting_owner(hold: Hold) -> Ticket | None:
    owner = hold.owner
    return owner if isinstance(owner, Ticket) and owner.state is TicketState.WAITING else None
