"""A load gets each chunk as it lands in RAM."""

from dataclasses import dataclass

from kvtier.core.index.entry import Hold, SlotState
from kvtier.core.index.listener import Reason
from kvtier.core.requests.prefetch.plan import PrefetchPlan
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.requests.transfers.job import Job, JobState
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.storage import Storage


@dataclass(eq=False)
class LoadJob(Job):
    plan: PrefetchPlan | None = None  # until it has all the slots that it will get
    read_seconds_left: float = 0.0
    checked: float = 0.0


class LoadGrants:
    def __init__(self, storage: Storage, planner: Planner, stats: Stats, timeout: float) -> None:
        self._storage = storage
        self._planner = planner
        self._stats = stats
        self._timeout = timeout
        self._progressed = 0.0  # when any load last got a grant

    def begin(self, job: LoadJob, read_timeout: float, now: float) -> None:
        job.read_seconds_left, job.checked = read_timeout, now
        job.plan = self._planner.add(job, job.worker.engine.id, job.order, job.steps)

    def grant(self, job: LoadJob, now: float) -> Hold | JobState | Reason:
        """A pin on its next chunk, or what it has to wait for, or why it fails."""
        chunk, storage = job.next_chunk, self._storage
        assert job.plan is not None
        storage.index.catch_up(chunk.entry)
        if chunk.in_ram:
            return storage.ram.pin(job, chunk)
        if self._is_filling(job, SlotState.READING):
            return JobState.WAITS_FOR_CHUNK
        if storage.source(chunk, now):
            self._planner.rewind(job.plan)
            return JobState.WAITS_FOR_CHUNK
        if self._is_filling(job, SlotState.STORING):
            return JobState.WAITS_FOR_CHUNK
        return self._stats.why_gone(chunk.entry.prefix_hash) or Reason.LATE

    def granted(self, job: LoadJob, now: float) -> None:
        """Pins have taken over from the reservations of its leading chunks."""
        assert job.plan is not None
        self._planner.pop(job.plan, job.granted)
        self._progressed = now

    def is_late(self, job: LoadJob, now: float) -> bool:
        """Waiting for others' reads or for RAM costs a load nothing, as long as any load moves."""
        elapsed, job.checked = now - job.checked, now
        if self._is_filling(job, SlotState.READING) or self._is_filling(job, SlotState.STORING):
            job.read_seconds_left -= min(elapsed, now - job.progressed + 0.1)
        if job.read_seconds_left < 0:
            return True
        if now - max(self._progressed, job.progressed) <= self._timeout:
            return False
        return not any(tier.reads.running for tier in self._storage.lower)

    def is_stranded(self, job: LoadJob) -> bool:
        """Whether the chunk that it waits for has no read running, and none planned."""
        assert job.plan is not None
        return job.plan.waits_in is None and not self._is_filling(job, SlotState.READING)

    def end_plan(self, job: LoadJob) -> None:
        if job.plan is not None:
            self._planner.remove(job.plan)
            job.plan = None

    def _is_filling(self, job: LoadJob, state: SlotState) -> bool:
        chunk = job.next_chunk
        return bool(self._storage.ram.filling(chunk.entry, state) & chunk.bit)
