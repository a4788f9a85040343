"""All tiers as one: where a chunk is, and how it gets to the others."""

from collections.abc import Callable, Collection, Iterable, Sequence

from kvtier.core.chores import Chores
from kvtier.core.config import Config, Limits
from kvtier.core.effects import Effects
from kvtier.core.eviction import POLICIES
from kvtier.core.index.entry import Chunk, Entry
from kvtier.core.index.holds import Holds
from kvtier.core.index.index import Index
from kvtier.core.index.listener import Reason
from kvtier.core.index.shards import ShardSet, bits
from kvtier.core.index.tenants import Tenant
from kvtier.core.tiers.ages import Ages
from kvtier.core.tiers.allocator import Allocator
from kvtier.core.tiers.disks import Disks
from kvtier.core.tiers.lower import LowerTier, TierContext, pins_of
from kvtier.core.tiers.ops import Op, Outcome, Probe, Read
from kvtier.core.tiers.ram import Ram, chunk_of, slot_of
from kvtier.core.tiers.remote import RemoteTier
from kvtier.protocol import ABSENT, DISK, RAM, REMOTE, TIERS


class Storage:
    def __init__(self, config: Config, chores: Chores, effects: Effects, now: float) -> None:
        allocator = Allocator(config.pool_bytes, config.segment_bytes)
        self.index = Index(POLICIES[config.policy](), config.pool_bytes, config.disk_bytes)
        self.holds = Holds(self.index, allocator.free)
        self.ram = Ram(self.index, self.holds, allocator, effects, self._is_written)
        self.ages = Ages(config.max_age)
        self.index.ram.shares.set_limits(config.pool_bytes, config.ram_quotas)
        context = TierContext(self.index, self.holds, self.ram, self.ages, effects, config.timeout)
        self.disks = Disks(config, context, chores, now)
        self.lower: list[LowerTier] = [*self.disks.tiers]  # nearest first
        self.remote = None
        if config.remote_ttl:
            self.remote = RemoteTier(
                len(self.lower), context, config.remote_ttl, config.remote_small_reads
            )
            self.lower.append(self.remote)
        self._chores = chores

    def set_limits(self, limits: Limits, now: float) -> None:
        self.index.ram.shares.set_limits(self.index.ram.capacity, limits.ram_quotas)
        self.disks.set_limits(limits, now)

    def set_time(self, unix_time: float) -> None:
        if self.ages.sweep_is_due(unix_time):
            self._remove(self.ages.is_too_old, Reason.TOO_OLD)

    def touch(self, tenant: Tenant, prompt_bytes: int, now: float) -> None:
        """It has sent a request."""
        tenant.seen, tenant.prompt_bytes = now, prompt_bytes
        self.index.ram.shares.touch(tenant)
        self.index.disk.shares.touch(tenant)

    def levels(self, entries: Iterable[Entry | None], shards: ShardSet, now: float) -> bytes:
        """For each entry, the furthest tier that these shards' chunks would have to come from."""
        degraded = [disk for disk in self.disks.tiers if disk.degraded]
        sweeping, levels = bool(self.index.sweeps), []
        for entry in entries:
            if entry is None:
                levels.append(ABSENT)
                continue
            if sweeping:
                self.index.catch_up(entry)
            lacking = shards[entry.table] & ~entry.ram
            if not lacking:
                levels.append(RAM)
                continue
            on_disk = entry.disk
            for disk in degraded:
                on_disk &= ~disk.out_of_reach(entry)
            lacking &= ~on_disk
            if not lacking:
                levels.append(DISK)
            elif entry.remote and self.remote and not lacking & ~self.remote.has(entry, now):
                levels.append(REMOTE)
            else:
                levels.append(ABSENT)
        return bytes(levels)

    def source(self, chunk: Chunk, now: float) -> LowerTier | None:
        """Where a chunk that is not in RAM can be read from."""
        self.index.catch_up(chunk.entry)
        for tier in self.lower:
            if tier.can_read(chunk, now):
                return tier
        return None

    def write_behind(self, chunk: Chunk, now: float, transient: bool = False) -> None:
        """The chunk has just come to RAM. A transient one is only for a decoder elsewhere."""
        if not transient:
            self.disks.write_behind(chunk, now)
        if self.remote:
            self.remote.write_behind(chunk.entry, chunk.bit, now)

    def refill(self, entries: Sequence[Entry], now: float) -> None:
        """Give the lower tiers what they lack of a prefix that is in use."""
        if any(disk.takes_writes(now) for disk in self.disks.tiers):
            for entry in entries:
                if entry.ram & ~entry.disk:
                    for bit in bits(entry.ram & ~entry.disk):
                        self.disks.write_behind(Chunk(entry, bit), now)
        if self.remote and self.remote.readable:
            self.remote.use(entries, now)

    def finish(self, op: Op, now: float) -> None:
        self.lower[op.tier].finish(op, now)
        if isinstance(op, Read) and op.outcome is Outcome.OK and not op.void:
            self.write_behind(chunk_of(op.pin), now)

    def expire(self, now: float) -> None:
        for tier in self.lower:
            tier.expire(now)
        self.index.ram.shares.tick(now)
        if not self.disks.recovering:
            self.index.disk.shares.tick(now)

    def advance(self, now: float) -> bool:
        """True if there is more to do at once."""
        more = self.ram.advance(now)
        more |= self.disks.advance(now)
        for tier in self.lower:
            more |= tier.advance(now)
        return more

    def clear(self, names: Collection[str]) -> None:
        """Forget what these tiers hold, and void the I/O that would bring any of it back."""
        levels = {TIERS.index(name) for name in names}
        for tier in self.lower:
            for op in tier.ops:
                if tier.level in levels or (RAM in levels and isinstance(op, Read)):
                    tier.void(op, Reason.CLEARED)
        if DISK in levels:
            self.disks.clear()
        if REMOTE in levels and self.remote:
            self.remote.renewals.clear()

        def clear_entry(entry: Entry) -> None:
            self._drop(entry, levels, Reason.CLEARED, delete=False)

        self._chores.add(self.index.sweep(clear_entry))
        self.index.tell_all_changed()

    def erase(self, tenant: Tenant) -> None:
        """From this node. The caller deletes what the remote store has."""
        if self.remote:
            for op in self.remote.running:
                if isinstance(op, Probe) and op.tenant == tenant.id:
                    op.void = True
        self._remove(lambda entry: entry.tenant is tenant, Reason.CLEARED)

    def _remove(self, must_go: Callable[[Entry], bool], reason: Reason) -> None:
        """As a clear does, but of some entries. Their files are deleted and their slots zeroed."""
        for tier in self.lower:
            for op in tier.ops:
                if any(must_go(pin.entries[0]) for pin in pins_of(op)):
                    tier.void(op, reason)
                    if isinstance(op, Read):
                        slot_of(op.pin).must_scrub = True

        def remove_entry(entry: Entry) -> None:
            if must_go(entry):
                for slot in entry.slots:
                    slot.must_scrub = True
                self._drop(entry, (RAM, DISK, REMOTE), reason, delete=True)

        self._chores.add(self.index.sweep(remove_entry))
        self.index.tell_all_changed()

    def _drop(self, entry: Entry, levels: Collection[int], reason: Reason, delete: bool) -> None:
        for tier in self.lower:
            if tier.level in levels:
                tier.queue.remove_all(entry, entry.ram)
        if REMOTE in levels and entry.remote:
            mask, entry.remote = entry.remote.mask, None
            self.index.tell_removed(entry, mask, REMOTE, reason)
        if RAM in levels:
            self.ram.drop(entry, entry.ram, reason)
        if DISK in levels:
            self.disks.drop(entry, entry.disk, reason, delete)

    def _is_written(self, entry: Entry) -> bool:
        """A disk's queue reserves what it waits for, but the remote's does not."""
        remote = self.remote
        return not (remote and any(remote.will_have(Chunk(entry, bit)) for bit in bits(entry.ram)))
