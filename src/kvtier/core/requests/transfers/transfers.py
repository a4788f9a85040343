"""The open jobs: which is granted next, what the others wait for, and how each ends."""

from collections import OrderedDict

from kvtier import protocol
from kvtier.core.chores import Chore, Chores
from kvtier.core.effects import Effects
from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Chunk, Entry, Hold
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.index.shards import bits
from kvtier.core.requests.match import Steps
from kvtier.core.requests.order import Urgency
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.requests.ticket import Ticket
from kvtier.core.requests.trails import Trails
from kvtier.core.requests.transfers import keys
from kvtier.core.requests.transfers.job import Job, JobState, Worker
from kvtier.core.requests.transfers.loads import LoadGrants, LoadJob
from kvtier.core.requests.transfers.stores import StoreGrants, StoreJob
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.ram import slot_of
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import MAX_OPEN, RAM, SKIP, ProtocolError

# The most that a worker has pinned, and so that a paused one can keep.
_WINDOW_BYTES = 256 << 20
_WINDOW_SHARE = 1 / 8  # of the pool
_WINDOW_CHUNKS = 64  # releasing them all is one step of the loop
_GRANTS_PER_SLICE = 32
_GRANTS_PER_MESSAGE = 6  # what sending one costs in time
_CHECKED_PER_TICK = 128


class Transfers(IndexListener):
    def __init__(
        self,
        storage: Storage,
        planner: Planner,
        trails: Trails,
        stats: Stats,
        chores: Chores,
        effects: Effects,
        timeout: float,
    ) -> None:
        self.loads = LoadGrants(storage, planner, stats, timeout)
        self.stores = StoreGrants(storage, trails)
        self.ungranted: OrderedDict[Job, None] = OrderedDict()
        self._storage = storage
        self._planner = planner
        self._stats = stats
        self._chores = chores
        self._effects = effects
        self._window = min(_WINDOW_BYTES, storage.index.ram.capacity * _WINDOW_SHARE)
        self._workers: OrderedDict[Worker, None] = OrderedDict()  # may have a job to grant
        self._for_chunk: dict[Chunk, dict[Job, None]] = {}
        self._for_room: OrderedDict[Job, None] = OrderedDict()
        storage.index.listen(self)

    # From workers.

    def begin(
        self, worker: Worker, request: protocol.Transfer, ticket: Ticket | None, now: float
    ) -> Job:
        if request.job in worker.jobs or len(worker.jobs) >= MAX_OPEN:
            raise ProtocolError(f"a job number in use, or more than {MAX_OPEN} open jobs")
        storage, shape = self._storage, worker.engine.shape
        shards = keys.shards_of(request.chunks, worker.hello, shape, storage.ram.allocator.largest)
        steps = Steps([], [])
        parents: list[Entry] = []
        if shape and shards:
            index, visit = storage.index, self._visit_of(request, ticket, now)
            tenant_id = request.tenant if isinstance(request, protocol.Store) else b""
            tenant = index.tenants.get(tenant_id)
            steps, parents = keys.steps_of(request.chunks, shards, shape, index, visit, tenant)
        job = self._new_job(worker, request, ticket, steps, parents, now)
        worker.jobs[request.job] = job
        self.ungranted[job] = None
        if shards is None or worker.withdrawn:
            self._fail(job, Reason.NEVER_STORED)
        elif steps.entries:
            self._enter(job, JobState.READY)
        else:
            self._enter(job, JobState.GRANTED)
        return job

    def copied(self, worker: Worker, message: protocol.Copied, now: float) -> None:
        job = worker.jobs.get(message.job)
        if job is None or message.count > len(job.unreleased):
            raise ProtocolError("more chunks copied than granted")
        worker.progressed = now
        self._release(job, message.count, True, now)

    def end(self, worker: Worker, number: int, now: float) -> None:
        job = worker.jobs.pop(number, None)
        if job is None:
            return
        self._enter(job, JobState.GRANTED)
        self._release(job, len(job.unreleased), False, now)
        self._storage.holds.release(job.hold)
        if job.ticket and isinstance(job, LoadJob):
            job.ticket.note("loaded", now)

    def withdraw(self, worker: Worker) -> None:
        """Its slots stay pinned, but nobody waits for the chunks that they were for."""
        worker.withdrawn = True
        self._chores.add(self._withdraw_each(worker))

    def disconnect(self, worker: Worker, now: float) -> None:
        worker.withdrawn = True
        self._chores.add(self._end_each(worker, now))

    # From the index.

    def added(self, entry: Entry, mask: int, level: int) -> None:
        if level == RAM:
            self._wake(entry, mask)

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        self._wake(entry, mask)

    def delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        self._wake(entry, mask)

    # From the clock.

    def advance(self, now: float) -> bool:
        """Make a slice of the grants that can be made. True if there may be more."""
        first_for_room = next(iter(self._for_room), None)
        if first_for_room is not None:
            self._enter(first_for_room, JobState.READY)
        work = 0
        while self._workers and work < _GRANTS_PER_SLICE:
            worker, _ = self._workers.popitem(last=False)
            if worker.ready and self._may_pin(worker):
                granted = self._grant(worker.ready.items[0], _GRANTS_PER_SLICE - work, now)
                work += _GRANTS_PER_MESSAGE + granted
                self._workers[worker] = None
        if first_for_room is not None and first_for_room in self._for_room:
            self._for_room.move_to_end(first_for_room, last=False)  # it still has no room
            return bool(self._workers)
        return bool(self._workers or (first_for_room and self._for_room))

    def tick(self, now: float) -> None:
        """The jobs that wait take turns at being checked for their deadlines."""
        for _ in range(min(len(self.ungranted), _CHECKED_PER_TICK)):
            job = next(iter(self.ungranted))
            self.ungranted.move_to_end(job)
            if isinstance(job, LoadJob):
                late, retry = self.loads.is_late(job, now), self.loads.is_stranded(job)
            else:
                assert isinstance(job, StoreJob)
                late = self.stores.is_late(job, now)
                retry = not self.stores.can_leave_to_another(job, now)
            if late:
                self._fail(job, Reason.LATE)
            elif retry and job.state is JobState.WAITS_FOR_CHUNK:
                self._enter(job, JobState.READY)

    def _visit_of(self, request: protocol.Transfer, ticket: Ticket | None, now: float) -> Visit:
        if ticket and ticket.visit:
            return ticket.visit
        copy = self._storage.ram.devices.copies.get(request.chunks[0].prefix_hash)
        return copy.visit if copy else Visit(now)

    def _new_job(
        self,
        worker: Worker,
        request: protocol.Transfer,
        ticket: Ticket | None,
        steps: Steps,
        parents: list[Entry],
        now: float,
    ) -> Job:
        hold = self._storage.holds.keep(worker, parents + steps.entries)
        if isinstance(request, protocol.Load):
            priority, turn = (ticket.order.priority, ticket.order.turn) if ticket else (0, 0)
            order = self._planner.order(Urgency.LOADING, priority, turn)
            load = LoadJob(request.job, worker, ticket, order, steps, hold, now)
            self.loads.begin(load, request.read_timeout, now)
            return load
        order = self._planner.order(Urgency.STORING)
        store = StoreJob(request.job, worker, ticket, order, steps, hold, now)
        assert isinstance(request, protocol.Store)
        self.stores.begin(store, request, now)
        return store

    def _grant(self, job: Job, most: int, now: float) -> int:
        """Grant the job's next chunks, until it has to wait. Gives how many."""
        worker = job.worker
        offsets: list[int] = []
        outcome: Hold | JobState | Reason | None = None
        while (
            len(offsets) < most and job.granted < len(job.steps.entries) and self._may_pin(worker)
        ):
            if isinstance(job, LoadJob):
                outcome = self.loads.grant(job, now)
            else:
                assert isinstance(job, StoreJob)
                outcome = self.stores.grant(job, now)
            if isinstance(outcome, JobState | Reason):
                break
            if outcome is not None:
                worker.pins += 1
                worker.pinned_bytes += slot_of(outcome).size
            offsets.append(SKIP if outcome is None else slot_of(outcome).offset)
            job.unreleased.append(outcome)
            job.granted += 1
        if offsets:
            job.progressed = now
            if isinstance(job, LoadJob):
                self.loads.granted(job, now)
            self._effects.send(worker.peer, protocol.Grant(job.number, offsets))
        if isinstance(outcome, Reason):
            self._fail(job, outcome)
        elif isinstance(outcome, JobState):
            self._enter(job, outcome)
        elif job.granted == len(job.steps.entries):
            self._enter(job, JobState.GRANTED)
            if job.ticket and isinstance(job, LoadJob) and "read" not in job.ticket.trace.timeline:
                job.ticket.note("read", now)
        return len(offsets)

    def _may_pin(self, worker: Worker) -> bool:
        full = worker.pinned_bytes >= self._window or worker.pins >= _WINDOW_CHUNKS
        return not (full or worker.withdrawn)

    def _release(self, job: Job, count: int, copied: bool, now: float) -> None:
        worker = job.worker
        for _ in range(count):
            pin = job.unreleased.popleft()
            if pin is None:
                continue
            if isinstance(job, StoreJob):
                self.stores.release(job, pin, copied, now)
            worker.pins -= 1
            worker.pinned_bytes -= slot_of(pin).size
            self._storage.holds.release(pin)
        if worker.ready:
            self._workers[worker] = None

    def _fail(self, job: Job, reason: Reason) -> None:
        self._enter(job, JobState.GRANTED)
        self._stats.failed["load" if isinstance(job, LoadJob) else "store"] += 1
        if job.ticket and isinstance(job, LoadJob):
            job.ticket.misses.within_hit = reason
        self._effects.send(job.worker.peer, protocol.Fail(job.number))

    def _enter(self, job: Job, state: JobState) -> None:
        """A job is filed under its state, and nowhere else."""
        if job.state is JobState.READY:
            job.worker.ready.discard(job)
        elif job.state is JobState.WAITS_FOR_ROOM:
            del self._for_room[job]
        elif job.state is JobState.WAITS_FOR_CHUNK:
            waiting = self._for_chunk[job.next_chunk]
            del waiting[job]
            if not waiting:
                del self._for_chunk[job.next_chunk]
        job.state = state
        if state is JobState.READY:
            job.worker.ready.add(job)
            self._workers[job.worker] = None
        elif state is JobState.WAITS_FOR_ROOM:
            self._for_room[job] = None
        elif state is JobState.WAITS_FOR_CHUNK:
            self._for_chunk.setdefault(job.next_chunk, {})[job] = None
        else:
            self.ungranted.pop(job, None)
            if isinstance(job, LoadJob):
                self.loads.end_plan(job)

    def _wake(self, entry: Entry, mask: int) -> None:
        if self._for_chunk and entry.holds:
            for bit in bits(mask):
                for job in list(self._for_chunk.get(Chunk(entry, bit), ())):
                    self._enter(job, JobState.READY)

    def _withdraw_each(self, worker: Worker) -> Chore:
        for job in list(worker.jobs.values()):
            self._enter(job, JobState.GRANTED)
            if isinstance(job, StoreJob):
                for pin in filter(None, job.unreleased):
                    self._storage.ram.abandon_fill(pin, Reason.LATE)
            yield

    def _end_each(self, worker: Worker, now: float) -> Chore:
        for number in list(worker.jobs):
            self.end(worker, number, now)
            yield
