"""The I/O that the cache asks of a lower tier's back end."""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from kvtier.core.index.entry import Hold


class Outcome(Enum):
    OK = "ok"
    MISSING = "missing"
    CORRUPT = "corrupt"
    FULL = "full"
    REFUSED = "refused"  # by a remote store that works otherwise
    ERROR = "error"
    LOST = "lost"  # the place that held all the tier's chunks has gone


class ChunkRef(NamedTuple):
    """A chunk as the I/O threads see it."""

    key: bytes
    parent: bytes
    size: int
    offset: int = 0
    tenant: bytes = b""


class StoredChunk(Struct, gc=False):
    """What a scan finds."""

    key: bytes
    parent: bytes
    size: int
    age: float
    tenant: bytes = b""


class Op(Struct, eq=False, kw_only=True):
    tier: int  # its place in the list of lower tiers
    started: float
    outcome: Outcome = Outcome.OK  # set by the I/O thread, as are the results
    void: bool = False  # its result must not be used, as after a clear


class Read(Op):
    ref: ChunkRef
    pin: Hold
    stored: float = 0.0  # as for a write


class Delete(Op, kw_only=True):
    evicted: list[ChunkRef] = []
    undeleted: list[ChunkRef] = []  # of those, the ones that are still there


class Write(Delete):
    """It deletes first, to make room."""

    refs: list[ChunkRef]
    pins: list[Hold]
    stored: list[float] = []  # under an age limit, the Unix time from which each one counts


class Probe(Op):
    """Which keys exist. Each row is a position's keys; the first `essential` form a prefix."""

    rows: list[list[bytes]]
    essential: int
    tenant: bytes = b""
    found: dict[bytes, float] = {}  # with their ages, if there is an age limit


class Renew(Op):
    """Tells a remote store what is in use. Each row is a position's chunks, and tails are first."""

    rows: list[list[ChunkRef]]
    missing: set[bytes] = set()


class Check(Op):
    """Whether the back end works. It reconnects, or makes its folder again, if it must."""


class Scan(Op):
    """Lists some of what is stored, and moves the cursor on: to None after the last."""

    cursor: int | None
    found: list[StoredChunk] = []


class Wipe(Op):
    """Makes all that is stored unreachable, even after a restart."""


class Purge(Op):
    """Frees the space of what has been wiped, which may take long."""
