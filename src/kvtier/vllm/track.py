"""What the scheduler's side knows about one request."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvtier.protocol import DISK, RAM, Lookup, LookupResult, Source
from kvtier.protocol.geometry import Geometry
from kvtier.vllm.adapters import Reading
from kvtier.vllm.chain import Chain
from kvtier.vllm.handoff import Handoff

_SOURCES: dict[int, Source] = {RAM: "ram", DISK: "disk"}


class Offer(NamedTuple):
    """A load of the tokens from `start` to `end`. It outlives the connection that it came by."""

    geometry: Geometry
    prefix_hashes: list[bytes]
    tiers: bytes | None  # where each chunk was at arrival; None for a hand-off
    start: int
    end: int

    def sources(self, end: int) -> dict[Source, int]:
        if self.tiers is None:
            return {"handoff": end - self.start}
        tokens: dict[Source, int] = {}
        size = self.geometry.chunk_tokens
        for chunk in range(self.start // size, -(-end // size)):
            source = _SOURCES.get(self.tiers[chunk], "remote")
            count = min((chunk + 1) * size, end) - max(chunk * size, self.start)
            tokens[source] = tokens.get(source, 0) + count
        return tokens


@dataclass(eq=False)
class Track:
    request: Any
    ticket: int
    handoff: Handoff
    adapter: Reading | None
    may_load: bool
    may_store: bool
    chain: Chain | None = None

    lookup: Lookup | None = None  # the latest, on this connection
    found: LookupResult | None = None  # the answer to it
    attempts: int = 0
    asked_for: int = 0  # the request's length at that lookup; 0 once the answer is used up

    offer: Offer | None = None  # the latest load that vLLM was told of
    declined: bool = False
    loaded: bool = False  # since it last computed. A second try could fail for ever.

    running: bool = False
    counted: bool = False
    finished: bool = False
    completed: bool = False

    offered_to: int = 0  # tokens whose whole chunks have been given to the workers to store
    backfill_to: int = 0  # tokens that it found cached, of which the server may lack some
    tail_offered: bool = False
    open_stores: int = 0
    held_blocks: list[Any] = field(default_factory=list)
