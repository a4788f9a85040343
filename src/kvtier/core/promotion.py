"""While the disks are idle, read ahead what the policy expects to be asked for."""

import math

from kvtier.core.chunk import Chunk
from kvtier.core.ledger import Ledger
from kvtier.core.planner import EXPECTED, Planner, Stream
from kvtier.core.storage import Storage

_GIVE_UP_SECONDS = 2.0


class Promotion:
    def __init__(self, storage: Storage, planner: Planner, ledger: Ledger) -> None:
        self._storage = storage
        self._planner = planner
        self._ledger = ledger
        self.streams: dict[Stream, float] = {}
        self._cleared = -math.inf

    def clear(self, now: float) -> None:
        """RAM stays as empty as the operator left it, until requests fill it."""
        self._cleared = now
        for stream in list(self.streams):
            self._end(stream)

    def tick(self, now: float) -> None:
        index, disks = self._storage.index, self._storage.disks
        for stream, deadline in list(self.streams.items()):
            if stream.cursor == len(stream.chunks) or now > deadline:
                self._end(stream)
        if self.streams or not disks.queues or any(queue.reads.running for queue in disks.queues):
            return
        for number, key in enumerate(index.policy.expected(now)):
            chunks = _prefix(index.chunks.get(key))
            if (
                any(chunk.slot is None for chunk in chunks)
                and chunks[-1].visit.time > self._cleared
            ):
                for chunk in chunks:
                    chunk.claims += 1
                stream = Stream("", (EXPECTED, 0, number), chunks)
                self.streams[stream] = now + _GIVE_UP_SECONDS * (number + 1)
                self._planner.add(stream)

    def _end(self, stream: Stream) -> None:
        del self.streams[stream]
        self._planner.remove(stream)
        self._ledger.promoted += len(stream.fetched)
        self._storage.index.release(stream.chunks)


def _prefix(chunk: Chunk | None) -> list[Chunk]:
    """The chunks of this chain that the node holds, from its start to its first gap."""
    chunks: list[Chunk] = []
    while chunk is not None:
        if chunk.slot is None and chunk.disk is None:
            chunks.clear()
        else:
            chunks.append(chunk)
        chunk = chunk.parent
    return chunks[::-1]
