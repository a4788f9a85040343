"""An engine as the server sees it: a scheduler, its workers, and the keys that they use."""

from functools import cached_property
from typing import NamedTuple

from kvtier.protocol import SchedulerHello, WorkerHello
from kvtier.protocol.geometry import Geometry, Group


class Strand(NamedTuple):
    """The chunks of one group on one shard. Replicas of a shard share a strand."""

    part: bytes
    group: Group
    size: int


class Shape:
    """The strands of an engine, and how their chunks hang together for eviction.

    Full-attention chunks form one chain through all shards, so that a link's shards go together.
    A window's chunk hangs on that chain, and nothing hangs on it.
    """

    def __init__(self, geometry: Geometry, workers: list[WorkerHello]) -> None:
        self.geometry = geometry
        strands = {
            part.id: Strand(part.id, group, part.block_bytes * geometry.span(group))
            for worker in workers
            for part, group in zip(worker.groups, geometry.groups, strict=True)
            if part.block_bytes
        }
        self.full = [strand for strand in strands.values() if strand.group.window is None]
        self.windowed = [strand for strand in strands.values() if strand.group.window]
        self.strands = self.full + self.windowed

    @cached_property
    def _previous(self) -> dict[bytes, bytes]:
        pairs = zip(self.full[1:], self.full, strict=False)
        hung = [(strand, self.full[-1]) for strand in self.windowed if self.full]
        return {child.part: parent.part for child, parent in (*pairs, *hung)}

    def parent_key(self, part: bytes, prefix_hash: bytes, after: bytes | None) -> bytes | None:
        if part in self._previous:
            return prefix_hash + self._previous[part]
        return after + self.full[-1].part if after and self.full else None


class Engine:
    def __init__(self, engine_id: str) -> None:
        self.id = engine_id
        self.scheduler: int | None = None
        self.hello: SchedulerHello | None = None
        self.joined = 0.0
        self.workers: dict[int, WorkerHello] = {}  # by peer
        self.shape: Shape | None = None  # set while the scheduler and all shards are connected
        self.namespace: dict[str, str] = {}

    @property
    def trouble(self) -> str:
        """Why it serves without the cache, if a worker has said so."""
        troubled = (worker for worker in self.workers.values() if worker.trouble)
        return next((f"shard {worker.shard}: {worker.trouble}" for worker in troubled), "")

    def reshape(self, chunk_size: int) -> None:
        self.shape = None
        if self.hello is None:
            return
        self.namespace = self.hello.namespace
        shards = {worker.shard: worker for worker in self.workers.values()}
        agree = all(len(worker.groups) == len(self.hello.groups) for worker in shards.values())
        if agree and not self.trouble and shards.keys() == set(range(self.hello.shards)):
            workers = [shards[shard] for shard in sorted(shards)]
            shape = Shape(Geometry.fit(self.hello.groups, chunk_size), workers)
            self.shape = shape if shape.strands else None
            self.namespace = self.hello.namespace | workers[0].layout
