"""Windows and recurrent state along an output, whose end nobody knows until it comes.

Engines store each chunk of them as they pass it, which holds no device block for long. A trail
stays in RAM alone, and loses its oldest chunks as it grows. What is left at its end goes to disk.
"""

from collections.abc import Iterable

from kvtier.core.index.entry import Chunk, Entry
from kvtier.core.index.listener import Reason
from kvtier.core.index.shards import bits
from kvtier.core.requests.ticket import Ticket
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import ChunkKey
from kvtier.protocol.geometry import OUTPUT_MARGIN


class Trails:
    def __init__(self, storage: Storage) -> None:
        self.leaves: dict[Entry, set[Ticket]] = {}  # and the outputs that need each
        self._storage = storage

    def extend(
        self, ticket: Ticket | None, stored: Iterable[tuple[Entry, ChunkKey]], now: float
    ) -> None:
        """These chunks are about to be stored."""
        latest = 0
        for entry, key in stored:
            if not key.trail or ticket is None:
                self._keep(entry, now)  # it is someone's checkpoint
            elif entry in self.leaves or not (entry.ram or entry.disk):
                self.leaves.setdefault(entry, set()).add(ticket)
                ticket.trail[entry] = key.trail
            latest = max(latest, key.trail)
        if ticket is not None and ticket.engine.shape is not None and latest:
            passed = self._passed(ticket, latest * ticket.engine.shape.geometry.chunk_tokens)
            # One that has yet to land would go to disk if it were cut now, so it waits.
            self._cut(ticket, [leaf for leaf in passed if not leaf.is_held])

    def end(self, ticket: Ticket, end: int, now: float) -> None:
        """Its output has ended, with KV for so many tokens."""
        self._cut(ticket, self._passed(ticket, end))
        for leaf in ticket.trail:
            self._keep(leaf, now)
        ticket.trail = {}

    def _keep(self, leaf: Entry, now: float) -> None:
        if self.leaves.pop(leaf, None):
            self._storage.index.catch_up(leaf)
            for bit in bits(leaf.ram):
                self._storage.write_behind(Chunk(leaf, bit), now)

    def _passed(self, ticket: Ticket, end: int) -> list[Entry]:
        """What no hit near this token or after it needs."""
        if ticket.engine.shape is None or not ticket.trail:
            return []
        geometry = ticket.engine.shape.geometry
        first = geometry.first_window(geometry.checkpoints(end, OUTPUT_MARGIN).start)
        return [leaf for leaf, count in ticket.trail.items() if count <= first]

    def _cut(self, ticket: Ticket, leaves: list[Entry]) -> None:
        for leaf in leaves:
            del ticket.trail[leaf]
            outputs = self.leaves.get(leaf)
            if outputs is None:
                continue
            outputs.discard(ticket)
            if not outputs:
                del self.leaves[leaf]
                self._drop(leaf)

    def _drop(self, leaf: Entry) -> None:
        self._storage.index.catch_up(leaf)
        if leaf.ram and not leaf.is_held:
            self._storage.ram.drop(leaf, leaf.ram, Reason.NO_CHECKPOINT)
            self._storage.index.prune(leaf)
