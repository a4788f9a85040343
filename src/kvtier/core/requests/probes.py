"""Asks the remote store for what a ticket's prefix lacks on this node."""

from collections.abc import Callable

from kvtier.core.requests.match import PrefixMatch
from kvtier.core.requests.ticket import Ticket, TicketState
from kvtier.core.tiers.remote import RemoteTier
from kvtier.core.tiers.storage import Storage

_AGAIN_SECONDS = 0.02  # for a hand-off that is still on its way


def probe(
    ticket: Ticket,
    match: PrefixMatch,
    storage: Storage,
    remote: RemoteTier,
    now: float,
    wake: Callable[[Ticket], None],
) -> None:
    """What it finds is trusted to be there, and is held for the ticket."""
    shape, lookup = match.shape, ticket.lookup
    positions = [match.positions[at] for at in match.absent_positions()]
    rows = [[entry.prefix_hash + shard.id for shard in shape.shards] for entry in positions]

    def answer(found: set[bytes], now: float) -> None:
        if ticket.state is TicketState.PROBING and ticket.lookup is lookup:
            ticket.state, ticket.probe_after = TicketState.UNANSWERED, now + _AGAIN_SECONDS
            if found:
                trust(found, now)
            wake(ticket)

    def trust(found: set[bytes], now: float) -> None:
        leaves = []
        for position, row in zip(positions, rows, strict=True):
            mask = 0
            for shard, key in zip(shape.shards, row, strict=True):
                if key in found:
                    mask |= position.table.masks[shard]
            full = mask & shape.full[position.table]
            if full:
                remote.trust(position, full, now)
            if mask != full:
                leaves.append(shape.windows_of(position))
                remote.trust(leaves[-1], mask & ~full, now)
        if leaves:
            ticket.window_holds.append(storage.holds.keep(ticket, leaves))

    ticket.state = TicketState.PROBING
    remote.probe(rows, len(shape.full.shards), now, answer)
