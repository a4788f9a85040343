"""All disks together: one quota, one ranking, and what is worth writing."""

import itertools

from kvtier.core.chores import Chores
from kvtier.core.config import Config, Limits
from kvtier.core.index.entry import Chunk, Entry
from kvtier.core.index.listener import Reason
from kvtier.core.index.pages import file_bytes
from kvtier.core.index.shards import bits
from kvtier.core.index.shares import Filter
from kvtier.core.index.tenants import Tenant
from kvtier.core.tiers.disk import DiskTier
from kvtier.core.tiers.lower import TierContext
from kvtier.core.tiers.ops import Outcome, Write
from kvtier.core.tiers.placement import PLACEMENTS
from kvtier.core.tiers.ram import chunk_of
from kvtier.core.tiers.recovery import Recovery
from kvtier.core.tiers.write_budget import WriteBudget

_FULL_SECONDS = 60.0
_PER_SLICE = 32  # entries evicted, or queued chunks passed on
_MOST_TRIED = 128
_MOST_UNDELETED = 4096


class Disks:
    def __init__(self, config: Config, context: TierContext, chores: Chores, now: float) -> None:
        self.tiers = [DiskTier(number, context, self) for number in range(config.disks)]
        self.evictions = 0
        self._limits: Limits = config
        self._writing_bytes = 0
        self._index = context.index
        self._chores = chores
        self._placement = PLACEMENTS[config.disk_placement]()
        self._recovery = Recovery(context.index, context.ages)
        self._budget: WriteBudget | None = None
        self._full_at_bytes = 0  # what the file system had room for when it filled
        self._full_until = 0.0
        self.set_limits(config, now)

    @property
    def used(self) -> int:
        """The files with their headers, and those being written."""
        return self._index.disk.shares.total + self._writing_bytes

    @property
    def recovering(self) -> bool:
        return any(disk.recovering for disk in self.tiers)

    @property
    def read_speed(self) -> float:
        """Of one prefix: on all disks at once, or on one."""
        speeds = [disk.read_speed for disk in self.tiers if disk.readable] or [1.0]
        return sum(speeds) if self._placement.stripes else sum(speeds) / len(speeds)

    def set_limits(self, limits: Limits, now: float) -> None:
        self._limits = limits
        self._index.disk.shares.set_limits(self._capacity, limits.disk_quotas)
        self._full_until = 0.0
        if not limits.disk_write_budget:
            self._budget = None
        elif self._budget is None:
            self._budget = WriteBudget(limits.disk_write_budget, now)
        else:
            self._budget.resize(limits.disk_write_budget, now)

    def write_behind(self, chunk: Chunk, now: float) -> None:
        """Queue a chunk in RAM, unless a good file of it exists or it is not worth the write."""
        if not self.tiers or self._has_or_will_have(chunk):
            return
        if self._budget is not None and not self._admit(self._budget, chunk, now):
            return
        self._enqueue(chunk, now)

    def advance(self, now: float) -> bool:
        """True if there is more to do at once."""
        more = False
        for disk in self.tiers:
            if disk.queue and not disk.takes_writes(now):
                more |= self._pass_queue_on(disk, now)
        # One disk at a time, the one that is furthest ahead of the index.
        scanned = max(self.tiers, key=lambda disk: len(disk.unindexed), default=None)
        if scanned and scanned.unindexed and len(scanned.deletions) < _MOST_UNDELETED:
            self._recovery.advance(scanned, now)
            self._index.disk.capacity = self._capacity
            return True
        forest = self._index.disk
        if (self.used > forest.capacity or forest.shares.over_quota) and not self.recovering:
            more |= self._trim(now)
        return more

    def clear(self) -> None:
        """The caller sweeps the index."""
        self._recovery.forget_visits()
        for disk in self.tiers:
            disk.wipe()

    # For the disks.

    def book_room(self, chunk: Chunk, now: float) -> bool:
        """If this gives True, the chunk's file is counted until its write has ended."""
        visit, tenant, forest = chunk.entry.visit, chunk.entry.tenant, self._index.disk
        size, quota = file_bytes(chunk.shard.size), forest.capacity
        if now < self._full_until and size <= self._full_at_bytes:
            quota = self._full_at_bytes

        def is_of_another_request(tail: Entry) -> bool:
            return tail.visit is not visit

        if not self._make_room_for_tenant(tenant, size, now, is_of_another_request):
            return False
        # Past the quota by more than a write could cause, it is trimmed in slices instead.
        while self.used <= forest.capacity and size <= quota < self.used + size:
            victim = forest.victim(now, tenant, is_of_another_request, may_pass=False)
            if victim is None:
                break
            self._evict(victim)
        if self.used + size > quota:
            return False
        self._writing_bytes += size
        return True

    def finish_write(self, disk: DiskTier, op: Write, now: float) -> None:
        chunk, ref = chunk_of(op.pins[0]), op.refs[0]
        self._writing_bytes -= file_bytes(ref.size)
        self._index.catch_up(chunk.entry)
        if op.void:
            if op.outcome is Outcome.OK:
                disk.deletions.add(ref)
                disk.deletions.voided.add(ref.key)
        elif op.outcome is Outcome.OK:
            if chunk.on_disk:  # the file that it replaces could not be read, or had no tenant
                is_overwritten = disk.is_indexed(ref, chunk)
                self.drop(chunk.entry, chunk.bit, Reason.LATE, delete=not is_overwritten)
            file = disk.file_for(chunk, ref.parent, ref.tenant)
            self._index.add_to_disk(chunk.entry, chunk.bit, file)
        else:
            self._write_failed(disk, op.outcome, now)
            if chunk.in_ram:
                self._enqueue(chunk, now)  # another disk may take it

    def drop(self, entry: Entry, mask: int, reason: Reason, delete: bool = True) -> None:
        if not mask:
            return
        if delete:
            for bit in bits(mask):
                disk = self.tiers[entry.file(bit).disk]
                ref = disk.ref(Chunk(entry, bit))
                disk.deletions.add(ref)
                if ref.tenant != entry.tenant.id:
                    disk.deletions.voided.add(ref.key)
        self._index.remove_from_disk(entry, mask, reason)

    def forget(self, disk: DiskTier) -> None:
        def forget_files(entry: Entry) -> None:
            self.drop(entry, disk.files_of(entry), Reason.LOST, delete=False)

        self._chores.add(self._index.sweep(forget_files))

    @property
    def _capacity(self) -> int:
        found = sum(disk.bytes_at_start for disk in self.tiers)
        return self._limits.disk_bytes + int(found * self._limits.recovered_share)

    def _make_room_for_tenant(
        self, tenant: Tenant, size: int, now: float, evictable: Filter
    ) -> bool:
        shares = self._index.disk.shares
        quota = shares.quota(tenant)
        while shares.used(tenant) + size > quota:
            if size > quota or tenant in shares.over_quota:
                return False
            victim = shares.worst_of(tenant, now, evictable)
            if victim is None:
                return False
            self._evict(victim)
        return True

    def _evict(self, entry: Entry) -> None:
        self._index.catch_up(entry)
        self.evictions += entry.disk.bit_count()
        self.drop(entry, entry.disk, Reason.EVICTED)
        self._index.prune(entry)

    def _trim(self, now: float) -> bool:
        """Back to the quotas, once they have been lowered."""
        if any(len(disk.deletions) >= _MOST_UNDELETED for disk in self.tiers):
            return False
        forest = self._index.disk
        for _ in range(_PER_SLICE):
            tails = (forest.shares.worst_of(tenant, now) for tenant in forest.shares.over_quota)
            victim = next(filter(None, tails), None)
            if victim is None and self.used > forest.capacity:
                victim = forest.victim(now, self._index.tenants.unsalted)
            if victim is None:
                return False
            self._evict(victim)
        return True

    def _has_or_will_have(self, chunk: Chunk) -> bool:
        if chunk.on_disk:
            file = chunk.entry.file(chunk.bit)
            disk = self.tiers[file.disk]
            if disk.readable and chunk not in disk.suspects and file.tenant is None:
                return True
        return any(disk.will_have(chunk) for disk in self.tiers)

    def _admit(self, budget: WriteBudget, chunk: Chunk, now: float) -> bool:
        parent = chunk.entry.parent
        if parent is not None and parent.ram:
            first = Chunk(parent, next(bits(parent.ram)))
            if not self._has_or_will_have(first):
                return False
        worth = self._index.policy.worth(chunk.entry.visit, now)
        return budget.admit(file_bytes(chunk.shard.size), worth, now)

    def _enqueue(self, chunk: Chunk, now: float) -> None:
        """If no disk takes it, it is queued again when it is next used."""
        disks = [disk for disk in self.tiers if disk.takes_writes(now)]
        if disks:
            self._placement.choose(chunk.entry, disks).queue.add(chunk, now)

    def _pass_queue_on(self, disk: DiskTier, now: float) -> bool:
        for _ in range(min(len(disk.queue), _PER_SLICE)):
            chunk = disk.queue.first()
            disk.queue.remove(chunk)
            self._enqueue(chunk, now)
        return bool(disk.queue)

    def _write_failed(self, disk: DiskTier, outcome: Outcome, now: float) -> None:
        disk.write_health.fail(now)
        if outcome is Outcome.FULL and len(self.tiers) == 1:
            # The file system is smaller than the quota: recycle the room that we have.
            self._full_at_bytes, self._full_until = self.used, now + _FULL_SECONDS
        elif outcome is Outcome.FULL:
            # Only a few are looked at: this disk may have no tail at all.
            tries = itertools.count()
            victim = self._index.disk.ranking.worst(
                now, lambda tail: next(tries) > _MOST_TRIED or bool(disk.files_of(tail))
            )
            if victim is not None and disk.files_of(victim):
                self._evict(victim)
