"""Grants slots to workers: to read from for a load, to write into for a store."""

import bisect
from collections import deque
from dataclasses import dataclass, field

from kvtier import protocol
from kvtier.core.chunk import Chunk, Slot, Visit
from kvtier.core.engine import Engine
from kvtier.core.io import Outside
from kvtier.core.ledger import Ledger, Reason
from kvtier.core.planner import LOADING, Order, Planner, Stream
from kvtier.core.ram import WRITE_LAG_SECONDS
from kvtier.core.storage import Storage
from kvtier.core.ticket import Ticket
from kvtier.protocol import MAX_OPEN, SKIP, ProtocolError, WorkerHello

_WINDOW_BYTES = 256 << 20
_WINDOW_SHARE = 1 / 8  # of the pool: the most that a paused worker can keep
_STORE_SECONDS = 1.0  # a store that waits for room keeps device blocks


@dataclass(eq=False)
class Worker:
    peer: int
    engine: Engine
    hello: WorkerHello
    jobs: dict[int, "Job"] = field(default_factory=dict)
    pinned_bytes: int = 0


@dataclass(eq=False)
class Job:
    number: int
    worker: Worker
    ticket: Ticket | None
    chunks: list[Chunk]  # claimed
    progressed: float
    order: Order = (LOADING, 0, 0)
    stream: Stream | None = None  # a load's, until it fails or has all its grants
    patience: float = 0.0
    is_store: bool = False
    transient: frozenset[Chunk] = frozenset()
    granted: int = 0
    unreleased: deque[tuple[Chunk, Slot | None]] = field(default_factory=deque)
    void: bool = False  # a store that a clear has overtaken
    withdrawn: bool = False


class Transfers:
    def __init__(
        self, storage: Storage, planner: Planner, ledger: Ledger, outside: Outside, timeout: float
    ) -> None:
        self.loads: list[Job] = []  # those that still wait for grants, in queue order
        self.stores: list[Job] = []
        self._storage = storage
        self._planner = planner
        self._ledger = ledger
        self._outside = outside
        self._timeout = timeout
        self._window = min(_WINDOW_BYTES, storage.index.ram.capacity * _WINDOW_SHARE)
        self._ticked = 0.0
        self._progressed = 0.0

    def begin(
        self, worker: Worker, request: protocol.Transfer, ticket: Ticket | None, now: float
    ) -> Job:
        if request.job in worker.jobs or len(worker.jobs) >= MAX_OPEN:
            raise ProtocolError(f"a job number in use, or more than {MAX_OPEN} open jobs")
        parts = worker.hello.groups
        if any(p.group >= len(parts) or not parts[p.group].block_bytes for p in request.chunks):
            raise ProtocolError("a piece of a group that this worker does not have")
        visit = (ticket and ticket.visit) or Visit(now)
        job = worker.jobs[request.job] = Job(request.job, worker, ticket, [], now)
        job.is_store = isinstance(request, protocol.Store)
        complete = self._claim(job, request.chunks, visit)
        if isinstance(request, protocol.Load):
            if ticket is not None:
                job.order = (LOADING, ticket.lookup.priority, ticket.arrival)
            job.stream, job.patience = (
                Stream(worker.engine.id, job.order, job.chunks),
                request.read_timeout,
            )
            self._planner.add(job.stream)
            bisect.insort(self.loads, job, key=lambda load: load.order)
        else:
            pieces = zip(job.chunks, request.chunks, strict=False)
            job.transient = frozenset(chunk for chunk, piece in pieces if piece.transient)
            self.stores.append(job)
        if not complete:
            self._fail(job, Reason.NEVER_STORED)
        elif not job.chunks:
            self._stop_granting(job)
        return job

    def copied(self, worker: Worker, message: protocol.Copied, now: float) -> None:
        job = worker.jobs.get(message.job)
        if job is None or message.count > len(job.unreleased):
            raise ProtocolError("more pieces copied than granted")
        self._release(job, message.count, now, commit=job.is_store and not job.void)

    def end(self, worker: Worker, number: int, now: float) -> None:
        if job := worker.jobs.pop(number, None):
            self._stop_granting(job)
            self._release(job, len(job.unreleased), now, commit=False)
            self._storage.index.release(job.chunks)
            if job.ticket and not job.is_store:
                job.ticket.note("loaded", now)

    def withdraw(self, worker: Worker) -> None:
        """Its slots stay pinned, but others may store or read the chunks that they were for."""
        for job in worker.jobs.values():
            self._stop_granting(job)
            if job.is_store and not job.withdrawn:
                self._storage.ram.filling -= {chunk for chunk, slot in job.unreleased if slot}
                self._storage.index.losses += 1
            job.withdrawn = True

    def void_stores(self, workers: list[Worker]) -> None:
        for worker in workers:
            for job in worker.jobs.values():
                job.void = job.is_store
        for job in list(self.stores):
            self._fail(job, Reason.CLEARED)

    def grant_loads(self, now: float) -> None:
        for job in list(self.loads):
            self._grant(job, now)

    def grant_stores(self, now: float) -> None:
        for job in list(self.stores):
            self._grant(job, now)

    def expire(self, now: float) -> None:
        """Waiting for others' reads or for RAM costs a load nothing, as long as any load moves."""
        elapsed, self._ticked = now - self._ticked, now
        reading = any(queue.reads.running for queue in self._storage.queues)
        for job in list(self.loads):
            if job.chunks[job.granted] in self._storage.ram.filling:
                job.patience -= min(elapsed, now - job.progressed + 0.1)
            stuck = not reading and now - max(self._progressed, job.progressed) > self._timeout
            if job.patience < 0 or stuck:
                self._fail(job, Reason.LATE)

    def _claim(self, job: Job, pieces: list[protocol.ChunkKey], visit: Visit) -> bool:
        shape, index = job.worker.engine.shape, self._storage.index
        if shape is None:
            return False
        for piece in pieces:
            part = job.worker.hello.groups[piece.group]
            size = part.block_bytes * piece.blocks
            parent = shape.parent_key(part.id, piece.prefix_hash, piece.parent)
            chunk = index.claim(piece.prefix_hash + part.id, size, parent, visit)
            job.chunks.append(chunk)
            if chunk.size != size or size > self._storage.ram.allocator.largest:
                return False
            if visit.time > chunk.visit.time:
                chunk.visit = visit
        return True

    def _grant(self, job: Job, now: float) -> None:
        worker, offsets, failure = job.worker, [], None
        while job.granted < len(job.chunks) and worker.pinned_bytes < self._window:
            chunk = job.chunks[job.granted]
            if job.is_store and (chunk.slot or chunk in self._storage.ram.filling):
                slot = None
            elif (slot := (self._to_write if job.is_store else self._to_read)(job, now)) is None:
                failure = self._why_hopeless(job, now)
                break
            worker.pinned_bytes += slot.size if slot else 0
            offsets.append(slot.offset if slot else SKIP)
            job.unreleased.append((chunk, slot))
            job.granted += 1
        if offsets:
            job.progressed = now
            self._outside.send(worker.peer, protocol.Grant(job.number, offsets))
        if failure:
            self._fail(job, failure)
        elif job.granted == len(job.chunks):
            self._stop_granting(job)
            if job.ticket and not job.is_store and "read" not in job.ticket.story.timeline:
                job.ticket.note("read", now)

    def _to_read(self, job: Job, now: float) -> Slot | None:
        slot = job.chunks[job.granted].slot
        if slot is not None and job.stream is not None:
            self._storage.ram.pin(slot)
            self._planner.pop(job.stream)
            self._progressed = now
        return slot

    def _to_write(self, job: Job, now: float) -> Slot | None:
        chunk, ram = job.chunks[job.granted], self._storage.ram
        slot = ram.allocate(chunk.size, now, spare=chunk.visit)
        if slot is not None:
            ram.filling.add(chunk)
        return slot

    def _why_hopeless(self, job: Job, now: float) -> Reason | None:
        """None if the job's next chunk is worth waiting for."""
        chunk, ram = job.chunks[job.granted], self._storage.ram
        if job.is_store:
            room_coming = ram.write_lag(now) < WRITE_LAG_SECONDS and (ram.pins or ram.for_disk)
            patient = now - job.progressed < _STORE_SECONDS
            return None if room_coming and patient else Reason.LATE
        if chunk in ram.filling or self._storage.source(chunk, now):
            return None
        return self._ledger.why_gone(chunk.key) or Reason.LATE

    def _release(self, job: Job, count: int, now: float, commit: bool) -> None:
        ram = self._storage.ram
        for _ in range(count):
            chunk, slot = job.unreleased.popleft()
            if slot is None:
                continue
            if job.is_store and not job.withdrawn:
                ram.filling.remove(chunk)
                if commit:
                    self._storage.install(chunk, slot, now, chunk in job.transient)
                else:
                    self._storage.index.losses += 1
            job.worker.pinned_bytes -= slot.size
            ram.unpin(slot)
        for waiting in job.worker.jobs.values() if job.is_store and count else ():
            waiting.progressed = now

    def _fail(self, job: Job, reason: Reason) -> None:
        self._stop_granting(job)
        self._ledger.failed["store" if job.is_store else "load"] += 1
        if job.ticket and not job.is_store:
            job.ticket.within_hit = reason
        self._outside.send(job.worker.peer, protocol.Fail(job.number))

    def _stop_granting(self, job: Job) -> None:
        waiting = self.stores if job.is_store else self.loads
        if job in waiting:
            waiting.remove(job)
        if job.stream is not None:
            self._planner.remove(job.stream)
            job.stream = None
