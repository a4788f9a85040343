"""What is known about one request. Each class names the only one that writes it."""

import math
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import NamedTuple

from kvtier.engine.identity.adapters import AdapterIdentity
from kvtier.engine.scheduler.hints import Hints
from kvtier.engine.scheduler.interfaces import EngineRequest, PrefixHasher
from kvtier.protocol import DISK, RAM, Bypass, Lookup, LookupResult, Source, Stop
from kvtier.protocol.geometry import Geometry

_SOURCES: dict[int, Source] = {RAM: "ram", DISK: "disk"}


class Phase(Enum):
    WAITING = auto()  # it has computed nothing yet
    RUNNING = auto()
    PREEMPTED = auto()
    COMPLETED = auto()
    ABORTED = auto()


class Access(Flag):
    """What a request may do with the cache."""

    NONE = 0
    LOAD = auto()
    STORE = auto()
    FULL = LOAD | STORE


class HandoffRole(Enum):
    NONE = auto()
    PREFILLER = auto()
    DECODER = auto()


class Handoff(NamedTuple):
    role: HandoffRole = HandoffRole.NONE
    name: str = ""
    end: int = 0  # how many tokens it covers


class Origin(NamedTuple):
    """Whose KV it is, and since when."""

    tenant: bytes
    time: float  # Unix time

    def covers(self, other: "Origin") -> bool:
        """As an erasure at this time does."""
        return other.tenant == self.tenant and other.time <= self.time


class KeyStatus(Enum):
    EXACT = auto()
    UNKNOWN_ADAPTER = auto()  # its bytes were not read, so the keys do not decide the KV


@dataclass
class Ticket:
    """Written by `ServerSession`."""

    number: int
    keys: KeyStatus = KeyStatus.EXACT
    openings: int = 0  # it is opened again on each new connection
    attempts: int = 0  # lookups sent
    asked_tokens: int = 0  # the request's length at the latest; 0 once the result is used up
    asked_at: float = 0.0  # when the latest lookup or refresh was sent
    reply_is_due: bool = False  # its reply should come at once, so the engine may pause for it
    # These last as long as the connection.
    hasher: PrefixHasher | None = None
    lookup: Lookup | None = None
    result: LookupResult | None = None


class LoadPlan(NamedTuple):
    """A load of the tokens from `start` to `end`. It outlives the connection that it came by."""

    geometry: Geometry
    prefix_hashes: list[bytes]
    tiers: bytes | None  # where each chunk was at arrival; None for a hand-off
    start: int
    end: int

    def sources(self, end: int) -> dict[Source, int]:
        """Where its tokens up to `end` come from."""
        if self.tiers is None:
            return {"handoff": end - self.start}
        tokens: dict[Source, int] = {}
        size = self.geometry.chunk_tokens
        for chunk in range(self.start // size, math.ceil(end / size)):
            source = _SOURCES.get(self.tiers[chunk], "remote")
            count = min((chunk + 1) * size, end) - max(chunk * size, self.start)
            tokens[source] = tokens.get(source, 0) + count
        return tokens


class LoadStatus(Enum):
    UNTRIED = auto()
    TRIED = auto()  # since the request last computed. A second try could fail for ever.


class ForkStatus(Enum):
    """Whether the load stops where other requests' prefixes part from this one's."""

    UNSEEN = auto()
    STOPPING = auto()
    PASSED = auto()  # the server has no hit that ends near it


class Lead(NamedTuple):
    """Another request's load, which this one waits for."""

    leader: "RequestState"
    end: int  # of the tokens that they share

    @property
    def is_delivered(self) -> bool:
        """The device has all of it that it will ever share, and has evicted none."""
        has_blocks = self.leader.phase in (Phase.WAITING, Phase.RUNNING)
        return has_blocks and not self.leader.request.is_loading


@dataclass
class LoadState:
    """Written by `Loads`."""

    status: LoadStatus = LoadStatus.UNTRIED
    declined: int = 0  # tokens of the hit that are cheaper to compute
    fork: ForkStatus = ForkStatus.UNSEEN
    past_fork: int = 0  # tokens of the hit that stopping gives up
    lead: Lead | None = None  # the latest
    is_repeat: bool = False  # the engine has had an answer, and asks again for want of blocks
    shared: int = 0  # chunks that it had in common with another request, when it was last planned
    plan: LoadPlan | None = None  # the latest that the engine was told of


class TailStatus(Enum):
    UNSTORED = auto()
    ORDERED = auto()


@dataclass
class StoreState:
    """Written by `Stores`."""

    ordered_to: int = 0  # tokens whose whole chunks need no further store
    backfill_to: int = 0  # but of this many the server may lack some
    windows_to: int = 0  # chunks whose windows need no further store
    opening: int = 0  # the ticket's opening for which those three hold
    tail: TailStatus = TailStatus.UNSTORED  # of a prefiller's hand-off
    pending: int = 0  # stores that a worker has yet to report
    held_blocks: list[int] = field(default_factory=list)  # from its end until its last store's


@dataclass(eq=False)
class RequestState:
    """Written by `RequestTracker`."""

    request: EngineRequest
    access: Access
    handoff: Handoff
    adapter: AdapterIdentity | None
    ticket: Ticket
    origin: Origin
    hints: Hints = field(default_factory=Hints)
    bypass: Bypass = ""  # why it has no access
    decodes: bool = False  # it comes from a prefiller
    stop: Stop = ""
    load: LoadState = field(default_factory=LoadState)
    store: StoreState = field(default_factory=StoreState)
    phase: Phase = Phase.WAITING

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.COMPLETED, Phase.ABORTED)

    def may(self, access: Access) -> bool:
        return access in self.access and self.ticket.keys is KeyStatus.EXACT

    @property
    def may_start_load(self) -> bool:
        return self.load.status is LoadStatus.UNTRIED and self.may(Access.LOAD)
