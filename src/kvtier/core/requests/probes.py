"""Asks the remote store for what a ticket's prefix lacks on this node. Tickets take turns."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable

from kvtier.core.index.entry import Entry
from kvtier.core.index.listener import IndexListener
from kvtier.core.requests.match import PrefixMatch
from kvtier.core.requests.shape import Shape
from kvtier.core.requests.ticket import Ticket, TicketState
from kvtier.core.tiers.lower import probe_seconds, search_seconds
from kvtier.core.tiers.storage import Storage

_HANDOFF_SECONDS = 0.02  # between probes for a hand-off that is still on its way
_LEAST_REPEAT_SECONDS = 0.5
_QUICK_SECONDS = 0.005

Found = dict[bytes, float]  # keys, with their ages


class Probes(IndexListener):
    """A ticket is probed before its answer, and ever more rarely while it waits for its engine."""

    def __init__(self, storage: Storage, wake: Callable[[Ticket], None], timeout: float) -> None:
        self._storage = storage
        self._remote = storage.remote
        self._wake = wake
        self._timeout = timeout
        self._queue: OrderedDict[Ticket, None] = OrderedDict()  # wait for a turn
        self._its_turn: Ticket | None = None
        self._owed: set[Ticket] = set()  # their answers wait for a first whole probe
        self._repeats: list[tuple[float, int, Ticket]] = []  # a heap
        self._repeat_at: dict[Ticket, float] = {}
        self._serials = itertools.count()
        self._latest_seconds = 0.0

    def deadline(self, ticket: Ticket) -> float:
        """Each probe has a deadline of its own, so only a long queue gets this far."""
        return ticket.asked + max(self._timeout, probe_seconds(self._timeout))

    def is_quick(self, ticket: Ticket) -> bool:
        """Whether its answer is likely to come sooner than its engine's next step."""
        return ticket.state is TicketState.PROBING and self._latest_seconds < _QUICK_SECONDS

    # Before the answer.

    def start_or_queue(self, ticket: Ticket, match: PrefixMatch, now: float) -> bool:
        """True if its probe has started. The ticket is woken when that ends."""
        if not ticket.probe_after:
            self._owed.add(ticket)
        if not self._has_room or (self._queue and ticket is not self._its_turn):
            self._queue[ticket] = None
            return False
        self._queue.pop(ticket, None)
        ticket.state = TicketState.PROBING
        self._probe(ticket, match, now)
        return True

    def next_in_queue(self) -> Ticket | None:
        self._its_turn = None
        if self._queue and self._has_room:
            self._its_turn, _ = self._queue.popitem(last=False)
        return self._its_turn

    def all_changed(self) -> None:
        if self._remote and not self._remote.readable:
            for ticket in self._queue:
                self._wake(ticket)

    # After it.

    def answered(self, ticket: Ticket, match: PrefixMatch, now: float) -> None:
        was_owed = ticket in self._owed
        self.forget(ticket)
        if self._remote is None or match.hit >= match.limit:
            return
        if was_owed:
            ticket.shed = True
            self._remote.shed["lookup"] += 1
        self._repeat_later(ticket, now)

    def repeat_next(self, now: float) -> Ticket | None:
        """Another node may have stored its prefix since. First probes go ahead of these."""
        if not self._repeats or self._repeats[0][0] > now:
            return None
        when, _, ticket = heapq.heappop(self._repeats)
        if self._repeat_at.get(ticket) != when:
            return ticket  # out of date, but it counts towards the slice
        del self._repeat_at[ticket]
        shape = ticket.engine.shape
        if shape is None or ticket.state is not TicketState.WAITING:
            return ticket
        match = PrefixMatch(ticket.lookup, ticket.positions, shape, self._storage, now)
        if match.hit < match.limit:
            if self._has_room and not (self._queue or ticket.tenant.erasures):
                self._probe(ticket, match, now)
            self._repeat_later(ticket, now)
        return ticket

    def forget(self, ticket: Ticket) -> None:
        self._queue.pop(ticket, None)
        self._owed.discard(ticket)
        self._repeat_at.pop(ticket, None)

    @property
    def _has_room(self) -> bool:
        return bool(self._remote and self._remote.can_probe)

    def _repeat_later(self, ticket: Ticket, now: float) -> None:
        when = self._repeat_at[ticket] = now + max(_LEAST_REPEAT_SECONDS, now - ticket.asked)
        heapq.heappush(self._repeats, (when, next(self._serials), ticket))

    def _probe(self, ticket: Ticket, match: PrefixMatch, started: float) -> None:
        assert self._remote is not None
        shape, hold = match.shape, ticket.hold
        positions = [match.positions[at] for at in match.absent_positions()]
        rows = [[entry.prefix_hash + shard.id for shard in shape.shards] for entry in positions]

        def answer(found: Found, now: float) -> None:
            self._latest_seconds = now - started
            if ticket.hold is not hold:  # it has started, ended or been looked up anew
                return
            if found:
                self._trust(ticket, shape, positions, found, now)
            if ticket.state is TicketState.PROBING:
                ticket.state = TicketState.UNANSWERED
                if not self._was_cut_short(rows, found, now - started):
                    ticket.probe_after = now + _HANDOFF_SECONDS
                    self._owed.discard(ticket)
                self._wake(ticket)

        self._remote.probe(rows, len(shape.full.shards), ticket.tenant.id, started, answer)

    def _was_cut_short(self, rows: list[list[bytes]], found: Found, seconds: float) -> bool:
        got_further = bool(rows) and found.keys() >= set(rows[0])
        return got_further and seconds >= search_seconds(self._timeout)

    def _trust(
        self, ticket: Ticket, shape: Shape, positions: list[Entry], found: Found, now: float
    ) -> None:
        """What was found is trusted to be there, and is held for the ticket."""
        assert self._remote is not None
        leaves = []
        for position in positions:
            mask, age = 0, 0.0
            for shard in shape.shards:
                if position.prefix_hash + shard.id in found:
                    mask |= position.table.masks[shard]
                    age = max(age, found[position.prefix_hash + shard.id])
            full = mask & shape.full[position.table]
            if full:
                self._remote.found(position, full, age, now)
            if mask != full:
                leaves.append(shape.windows_of(position))
                self._remote.found(leaves[-1], mask & ~full, age, now)
        if leaves:
            ticket.window_holds.append(self._storage.holds.keep(ticket, leaves))
