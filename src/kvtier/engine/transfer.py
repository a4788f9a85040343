"""A load or a store, as an engine's scheduler orders it. Device blocks stay on this side."""

import time

from msgspec import Struct, field

from kvtier import protocol


class ChunkCopy(Struct, array_like=True, gc=False):
    """A chunk of one group, and the device blocks that it goes to or comes from."""

    group: int
    prefix_hash: bytes
    blocks: list[int]
    parent: bytes | None = None  # the prefix hash before it
    transient: bool = False  # a hand-off's tail, of no use to anyone else
    trail: int = 0  # for a window in an output that goes on: the chunks up to its end

    def key(self) -> protocol.ChunkKey:
        return protocol.ChunkKey(
            self.group, self.prefix_hash, len(self.blocks), self.parent, self.transient, self.trail
        )


class Transfer(Struct):
    job: int
    ticket: int
    chunks: list[ChunkCopy]

    def request(self) -> protocol.Transfer:
        """What the server is asked for."""
        raise NotImplementedError


class Load(Transfer):
    read_timeout: float = 60  # how long its own reads may take

    def request(self) -> protocol.Load:
        keys = [chunk.key() for chunk in self.chunks]
        return protocol.Load(self.job, self.ticket, keys, self.read_timeout)


class Store(Transfer):
    tenant: bytes = b""
    arrived: float = 0.0  # its request, in Unix time
    is_write_back: bool = False
    ordered: float = field(default_factory=time.time)

    def request(self) -> protocol.Store:
        keys = [chunk.key() for chunk in self.chunks]
        return protocol.Store(
            self.job, self.ticket, keys, self.tenant, self.arrived, self.is_write_back, self.ordered
        )
