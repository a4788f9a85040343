"""An engine as the server sees it: a scheduler, and its workers on this node."""

from kvtier.core.index.index import Index
from kvtier.core.requests.shape import Shape
from kvtier.protocol import SchedulerHello, WorkerHello
from kvtier.protocol.geometry import Geometry


class Engine:
    def __init__(self, engine_id: str) -> None:
        self.id = engine_id
        self.scheduler: int | None = None
        self.hello: SchedulerHello | None = None
        self.name = ""  # in status and metrics
        self.joined = 0.0
        self.writes_back = False  # RAM may give up what its device holds
        self.workers: dict[int, WorkerHello] = {}  # by peer
        self.shape: Shape | None = None  # set while the scheduler and all shards are connected
        self.namespace: dict[str, str] = {}
        self.turn = 0  # of its latest request, in the order of reads

    @property
    def trouble(self) -> str:
        """Why it serves without the cache, if a worker has said so."""
        troubled = (worker for worker in self.workers.values() if worker.trouble)
        return next((f"shard {worker.shard}: {worker.trouble}" for worker in troubled), "")

    @property
    def has_other_machines(self) -> bool:
        return self.hello is not None and self.hello.machines > 1

    @property
    def device_bytes(self) -> int:
        """What its device could hold in RAM's place."""
        if self.hello is None or self.shape is None:
            return 0
        chunks = self.hello.device_tokens // self.shape.geometry.chunk_tokens
        return chunks * self.shape.position_bytes

    def reshape(self, chunk_size: int, index: Index) -> None:
        self.shape = None
        if self.hello is None:
            return
        self.namespace = self.hello.namespace
        shards = {worker.shard: worker for worker in self.workers.values()}
        if self.trouble or len(shards) != self.hello.shards:
            return
        workers = [shards[shard] for shard in sorted(shards)]
        if any(len(worker.groups) != len(self.hello.groups) for worker in workers):
            return
        self.namespace = self.hello.namespace | workers[0].layout
        if any(group.block_bytes for worker in workers for group in worker.groups):
            self.shape = Shape(Geometry.fit(self.hello.groups, chunk_size), workers, index)
