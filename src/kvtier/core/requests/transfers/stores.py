"""A store gets a new slot for each chunk that RAM lacks."""

import math
from dataclasses import dataclass

from kvtier import protocol
from kvtier.core.index.entry import Entry, Hold, SlotState
from kvtier.core.index.listener import Reason
from kvtier.core.requests.trails import Trails
from kvtier.core.requests.transfers.job import Job, JobState, Worker
from kvtier.core.tiers.ram import chunk_of, slot_of
from kvtier.core.tiers.storage import Storage

_ROOM_SECONDS = 1.0  # a store that waits keeps device blocks
_TAKE_OVER_SECONDS = 0.25


@dataclass(eq=False)
class StoreJob(Job):
    clears: int = 0  # of RAM, before it began
    arrived: float = 0.0  # its request, in Unix time
    is_write_back: bool = False
    is_outdated: bool = False  # it was ordered from an earlier server, or is from before a clear
    transient: frozenset[Entry] = frozenset()
    pinned_since: float = 0.0  # when the oldest of its present slots was granted, at the latest


class StoreGrants:
    def __init__(self, storage: Storage, trails: Trails) -> None:
        self.clears = 0
        self._cleared_at = -math.inf
        self._storage = storage
        self._trails = trails

    def clear(self) -> None:
        """RAM has been cleared. Nothing from before is to come back to it."""
        self.clears += 1
        self._cleared_at = self._storage.ages.unix_time

    def begin(self, job: StoreJob, request: protocol.Store, now: float) -> None:
        ages = self._storage.ages
        job.clears, job.arrived = self.clears, request.arrived or ages.unix_time
        job.is_write_back = request.is_write_back
        was_cleared = request.is_write_back and job.arrived < self._cleared_at
        job.is_outdated = was_cleared or 0 < request.ordered < ages.began
        chunks = list(zip(job.steps.entries, request.chunks, strict=False))
        job.transient = frozenset(entry for entry, key in chunks if key.transient)
        self._trails.extend(job.ticket, chunks, now)
        if request.is_write_back:
            for entry in job.steps.entries:
                self._storage.ram.devices.unmark_duplicate(entry)

    def grant(self, job: StoreJob, now: float) -> Hold | JobState | Reason | None:
        """A pin on a slot for its next chunk, or None if RAM has or declines it, or as for a load.

        It does not rely on a read, which may fail, nor for long on another store, which may hang.
        """
        chunk, ram = job.next_chunk, self._storage.ram
        if refusal := self._refusal(job, chunk.entry):
            return refusal
        self._storage.index.catch_up(chunk.entry)
        if chunk.in_ram:
            return None
        # A write-back's turn has ended, so the policy knows what it is worth.
        is_optional = job.is_write_back and not self._is_wanted(chunk.entry)
        if is_optional and not ram.is_worth_room(chunk, now):
            return None
        if self.can_leave_to_another(job, now):
            return JobState.WAITS_FOR_CHUNK
        is_handoff = bool(job.ticket and job.ticket.lookup.offers)
        pin = ram.begin_fill(job, chunk, SlotState.STORING, now, job.hold, is_awaited=is_handoff)
        if pin is None:
            return JobState.WAITS_FOR_ROOM if self._room_is_coming() else Reason.LATE
        if not job.unreleased:
            job.pinned_since = now
        return pin

    def can_leave_to_another(self, job: StoreJob, now: float) -> bool:
        """Whether another worker, which is not stuck, is storing the job's next chunk."""
        chunk = job.next_chunk
        for pin in self._storage.ram.fills.get(chunk.entry, ()):
            other = pin.owner
            if pin.masks[0] == chunk.bit and isinstance(other, StoreJob):
                moved = max(other.pinned_since, other.worker.progressed)
                if other.clears == self.clears and now - moved < _TAKE_OVER_SECONDS:
                    return True
        return False

    def is_late(self, job: StoreJob, now: float) -> bool:
        waited = now - max(job.progressed, job.worker.progressed)
        return job.state is JobState.WAITS_FOR_ROOM and waited >= _ROOM_SECONDS

    def release(self, job: StoreJob, pin: Hold, copied: bool, now: float) -> None:
        ram, chunk = self._storage.ram, chunk_of(pin)
        refusal = self._refusal(job, chunk.entry)
        slot_of(pin).must_scrub = refusal is not None
        if copied and not refusal and slot_of(pin).state is SlotState.STORING:
            self._storage.index.catch_up(chunk.entry)
            self._storage.ages.note_stored(chunk.entry, self._stored_at(job, chunk.entry))
            ram.finish_fill(pin)
            if chunk.entry not in self._trails.leaves:
                self._storage.write_behind(chunk, now, transient=chunk.entry in job.transient)
        else:
            ram.abandon_fill(pin, Reason.LATE)

    def _is_wanted(self, entry: Entry) -> bool:
        """By a waiting request or a hint, or as another shard's part of it is in RAM."""
        others = (hold for hold in entry.holds or () if not isinstance(hold.owner, Worker))
        return bool(entry.ram or entry in self._storage.ram.fills) or any(others)

    def _refusal(self, job: StoreJob, entry: Entry) -> Reason | None:
        if job.clears != self.clears or job.is_outdated:
            return Reason.CLEARED
        if entry.tenant.erasures or job.arrived <= entry.tenant.erased_at:
            return Reason.CLEARED
        if self._stored_at(job, entry) < self._storage.ages.cutoff:
            return Reason.TOO_OLD
        return None

    def _stored_at(self, job: StoreJob, entry: Entry) -> float:
        """What comes back from a device is as old as it was when RAM gave it up."""
        if job.is_write_back:
            copy = self._storage.ram.devices.copies.get(entry.prefix_hash)
            if copy is not None and copy.stored:
                return copy.stored
        return job.arrived

    def _room_is_coming(self) -> bool:
        storage = self._storage
        if storage.ram.making_room or storage.holds.pins or storage.index.sweeps:
            return True
        return any(tier.queue.reserves_any for tier in storage.lower)
