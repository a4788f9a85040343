"""One load or store of one worker."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from kvtier.core.index.entry import Chunk, Hold
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.match import Steps
from kvtier.core.requests.order import Order, OrderedSet
from kvtier.core.requests.ticket import Ticket
from kvtier.protocol import WorkerHello


class JobState(Enum):
    READY = auto()  # its next chunk is tried as soon as its worker may pin more
    WAITS_FOR_CHUNK = auto()  # which is being read, or which another worker is storing
    WAITS_FOR_ROOM = auto()
    GRANTED = auto()  # it has all the slots that it will get


@dataclass(eq=False)
class Worker:
    peer: int
    engine: Engine
    hello: WorkerHello
    jobs: dict[int, Job] = field(default_factory=dict)
    ready: OrderedSet[Job] = field(default_factory=OrderedSet)
    pins: int = 0
    pinned_bytes: int = 0
    progressed: float = 0.0  # when it last reported a copy
    withdrawn: bool = False  # it gets no more grants


@dataclass(eq=False)
class Job:
    number: int
    worker: Worker
    ticket: Ticket | None
    order: Order
    steps: Steps  # a chunk each
    hold: Hold
    progressed: float  # when it last got a grant
    state: JobState = JobState.READY
    granted: int = 0
    unreleased: deque[Hold | None] = field(default_factory=deque)  # None for a chunk to skip

    @property
    def next_chunk(self) -> Chunk:
        return Chunk(self.steps.entries[self.granted], self.steps.masks[self.granted])
