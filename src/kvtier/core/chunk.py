"""What the index knows about one chunk."""

from __future__ import annotations

from msgspec import Struct

# There are millions of these and they form no cycles, so the collector is told to skip them.


class Slot(Struct, eq=False, gc=False):
    """A range of the pool. It is reused only when no chunk owns it and no pin is left."""

    offset: int
    size: int
    pins: int = 0
    owned: bool = False


class Visit(Struct, eq=False, gc=False):
    """One request's use of a prefix. Policies subclass it to remember more."""

    time: float


class Chunk(Struct, eq=False, gc=False):
    key: bytes
    visit: Visit  # the latest use
    size: int = 0
    parent: Chunk | None = None  # the chunk without which this one is worthless
    slot: Slot | None = None  # where it is in RAM
    disk: int | None = None  # which disk has it
    remote_until: float = 0  # until when the remote store is trusted to have it
    claims: int = 0  # tickets, transfers and I/O that refer to it
    staged: int = 0  # of those, the ones for which it has to stay in RAM
    children: int = 0  # indexed chunks whose parent it is
    ram_children: int = 0
    disk_children: int = 0
