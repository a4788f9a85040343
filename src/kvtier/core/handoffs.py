"""Prefill/decode hand-offs: a claim that keeps a prefiller's chunks until its decoder has them."""

from dataclasses import dataclass

from kvtier.core.chunk import Chunk, Visit
from kvtier.core.engine import Shape
from kvtier.core.ledger import Reason
from kvtier.core.storage import Storage
from kvtier.protocol import MAX_OPEN, Lookup

LEASE_SECONDS = 30.0


@dataclass
class Lease:
    chunks: list[Chunk]
    tail: list[Chunk]
    expires: float | None = None  # set once the prefiller will store no more


class Handoffs:
    def __init__(self, storage: Storage) -> None:
        self.leases: dict[str, Lease] = {}
        self._storage = storage

    def offer(self, lookup: Lookup, shape: Shape, visit: Visit) -> None:
        """Claim the chunks now, before they exist, so that none is evicted as it lands."""
        if lookup.offers in self.leases or not lookup.tail_end or len(self.leases) >= MAX_OPEN:
            return
        prefix_hashes, lease = lookup.prefix_hashes, Lease([], [])
        firsts = [shape.geometry.first_chunk(s.group, lookup.tail_end) for s in shape.strands]
        for position, prefix_hash in enumerate(prefix_hashes):
            after = prefix_hashes[position - 1] if position else None
            for strand, first in zip(shape.strands, firsts, strict=True):
                if position >= first:
                    parent = shape.parent_key(strand.part, prefix_hash, after)
                    chunk = self._storage.index.claim(
                        prefix_hash + strand.part, strand.size, parent, visit
                    )
                    if chunk.slot or chunk.disk is not None:
                        chunk.remote_until = 0  # a decoder elsewhere depends on it, so make sure
                    (lease.tail if position == len(prefix_hashes) - 1 else lease.chunks).append(
                        chunk
                    )
        self.leases[lookup.offers] = lease

    def seal(self, name: str, now: float) -> None:
        if (lease := self.leases.get(name)) and lease.expires is None:
            lease.expires = now + LEASE_SECONDS

    def may_grow(self, name: str) -> bool:
        """Whether more of this hand-off may yet arrive."""
        lease = self.leases.get(name)
        if lease is None:
            return bool(self._storage.remote and self._storage.remote.up)
        filling = self._storage.ram.filling
        return lease.expires is None or not filling.isdisjoint([*lease.chunks, *lease.tail])

    def end(self, name: str) -> None:
        if lease := self.leases.pop(name, None):
            for chunk in lease.tail:
                if not (chunk.staged or any(chunk in other.tail for other in self.leases.values())):
                    self._storage.ram.drop(chunk, Reason.EVICTED)
            self._storage.index.release([*lease.chunks, *lease.tail])

    def expire(self, now: float) -> None:
        for name, lease in list(self.leases.items()):
            if lease.expires is not None and now > lease.expires:
                self.end(name)
