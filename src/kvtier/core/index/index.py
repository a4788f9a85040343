"""One entry for each position in a prefix, and where its chunks are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from kvtier.core.chores import Chore
from kvtier.core.eviction.base import Policy, Visit
from kvtier.core.index.entry import Entry, File, Slot, rank
from kvtier.core.index.forest import DiskForest, RamForest
from kvtier.core.index.last_resort import LastResort
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.index.shards import ShardTable, ShardTables, bits
from kvtier.core.index.sweep import BUCKETS, Sweep
from kvtier.core.index.tenants import Tenant, Tenants
from kvtier.protocol import DISK, RAM

_SWEPT_PER_SLICE = 128  # entries and their chunks


class Index:
    """An entry stays while a tier has a chunk of it, it is held, or it has children.

    Whoever creates an entry holds it or prunes it, and whoever removes chunks prunes.
    """

    def __init__(self, policy: Policy, ram_bytes: int, disk_bytes: int) -> None:
        self.policy = policy
        self.tables = ShardTables()
        self.tenants = Tenants()
        self.ram = RamForest(ram_bytes, policy.ranking(ram_bytes))
        self.disk = DiskForest(disk_bytes, policy.ranking(disk_bytes))
        self.last_resort = LastResort()
        self._listeners: list[IndexListener] = []
        self.observer: IndexListener | None = None  # also hears of entries that nobody keeps
        self.sweeps: list[Sweep] = []
        self._catching_up: Entry | None = None
        # By the hash's first byte: one table of millions would stall the loop each time it grew.
        self._buckets: list[dict[bytes, Entry]] = [{} for _ in range(BUCKETS)]

    def __iter__(self) -> Iterator[Entry]:
        for entry in chain.from_iterable(bucket.values() for bucket in self._buckets):
            yield entry
            if entry.windows is not None:
                yield entry.windows

    # Entries.

    def get(self, prefix_hash: bytes) -> Entry | None:
        return self._buckets[prefix_hash[0]].get(prefix_hash)

    def entry(
        self, prefix_hash: bytes, parent: Entry | None, table: ShardTable, visit: Visit
    ) -> Entry:
        """The entry of this position, which is made if there is none."""
        bucket = self._buckets[prefix_hash[0]]
        entry = bucket.get(prefix_hash)
        if entry is None:
            entry = bucket[prefix_hash] = Entry(prefix_hash, visit, table, self.tenants.unsalted)
        if entry.parent is None and parent is not None:
            self._adopt(parent, entry)
        return entry

    def path(self, prefix_hashes: Sequence[bytes], table: ShardTable, visit: Visit) -> list[Entry]:
        """The entries of a whole prefix. Following children spares the tables' cache misses."""
        entries = []
        entry: Entry | None = None
        for prefix_hash in prefix_hashes:
            child = entry.child if entry else None
            if child is not None and child.prefix_hash == prefix_hash:
                entry = child
            else:
                entry = self.entry(prefix_hash, entry, table, visit)
            entries.append(entry)
        return entries

    def windows_of(self, entry: Entry, mask: int) -> Entry:
        """The position's leaf for these shards' windows, which is made if there is none."""
        if entry.windows is None:
            entry.windows = Entry(entry.prefix_hash, entry.visit, entry.table, entry.tenant, entry)
        windows = entry.windows
        # A recovered file's name does not say that it is a window. Nor does its shard: another
        # model may have the same one with full attention.
        if entry.disk & mask:
            self.catch_up(entry)
            self.catch_up(windows)
            if not (windows.ram or windows.disk) or entry.stored < windows.stored:
                windows.stored = entry.stored
            for bit in bits(entry.disk & mask):
                if not windows.disk & bit:
                    self._put_file(windows, bit, entry.file(bit))
                self._take_files(entry, bit)
        return windows

    def assign(self, positions: Iterable[Entry], tenant: Tenant) -> None:
        """Entries are made unsalted, as are earlier releases' files, until their tenant comes."""
        unsalted = self.tenants.unsalted
        if tenant is unsalted:
            return
        for position in [each for each in positions if each.tenant is unsalted]:
            for entry in filter(None, (position, position.windows)):
                if entry.ram or entry.disk:
                    self.ram.hand_over(entry, tenant)
                    self.disk.hand_over(entry, tenant)
                    entry.files = tuple(replace(file, tenant=b"") for file in entry.files)
                entry.tenant = tenant

    def prune(self, entry: Entry | None) -> None:
        """Forget an entry that nothing keeps, and the ancestors that only it kept."""
        while entry is not None and entry is not self._catching_up:
            if entry.ram or entry.disk or entry.child or entry.windows or entry.is_held:
                return
            parent, entry.parent = entry.parent, None
            if parent is not None and parent.windows is entry:
                parent.windows = None
            elif self.get(entry.prefix_hash) is entry:
                del self._buckets[entry.prefix_hash[0]][entry.prefix_hash]
                if parent is not None:
                    _disown(parent, entry)
            entry = parent

    # Chunks.

    def add_to_ram(self, entry: Entry, bit: int, slot: Slot) -> None:
        slots, at = entry.slots, rank(entry.ram, bit)
        entry.slots = (*slots[:at], slot, *slots[at:])
        entry.ram |= bit
        self.ram.add(entry, bit)
        self.tell_added(entry, bit, RAM)

    def remove_from_ram(self, entry: Entry, mask: int, reason: Reason) -> tuple[Slot, ...]:
        """Gives the slots that the chunks had."""
        if mask == entry.ram:
            removed, entry.slots = entry.slots, ()
        else:
            removed = tuple(map(entry.slot, bits(mask)))
            entry.slots = tuple(map(entry.slot, bits(entry.ram & ~mask)))
        entry.ram &= ~mask
        self.ram.remove(entry, mask)
        self.last_resort.note(entry)
        parent = entry.parent
        if parent is not None and (parent.ram_children or parent.is_held):  # or it is ranked
            self.last_resort.note(parent)
        self.tell_removed(entry, mask, RAM, reason)
        return removed

    def add_to_disk(self, entry: Entry, bit: int, file: File) -> None:
        self._put_file(entry, bit, file)
        self.tell_added(entry, bit, DISK)

    def remove_from_disk(self, entry: Entry, mask: int, reason: Reason) -> None:
        self._take_files(entry, mask)
        self.tell_removed(entry, mask, DISK, reason)

    # News.

    def listen(self, listener: IndexListener) -> None:
        self._listeners.append(listener)

    def tell_added(self, entry: Entry, mask: int, level: int) -> None:
        if entry.holds or entry.position.holds:  # or nobody waits for it
            for listener in self._listeners:
                listener.added(entry, mask, level)
        if self.observer:
            self.observer.added(entry, mask, level)

    def tell_removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        for listener in self._listeners:
            listener.removed(entry, mask, level, reason)
        if self.observer:
            self.observer.removed(entry, mask, level, reason)

    def tell_delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        for listener in self._listeners:
            listener.delayed(entry, mask, reason)
        if self.observer:
            self.observer.delayed(entry, mask, reason)

    def tell_all_changed(self) -> None:
        for listener in self._listeners:
            listener.all_changed()
        if self.observer:
            self.observer.all_changed()

    # Sweeps.

    def sweep(self, change: Callable[[Entry], None]) -> Chore:
        """Change every entry as it is now. Gives the chore that has to be run for it."""
        sweep = Sweep(change)
        self.sweeps.append(sweep)
        return self._run(sweep)

    def catch_up(self, entry: Entry) -> None:
        """Call before reading or adding an entry's chunks. It stays indexed until its turn."""
        if self.sweeps:
            self._catching_up = entry
            for sweep in self.sweeps:
                sweep.apply(entry)
            self._catching_up = None

    def _run(self, sweep: Sweep) -> Chore:
        work = 0
        for number in range(BUCKETS):
            for entry in list(self._buckets[number].values()):
                for each in filter(None, (entry.windows, entry)):
                    work += 1 + len(each.slots) + len(each.files) // 2
                    self.catch_up(each)
                    self.prune(each)
                if work >= _SWEPT_PER_SLICE:
                    work = 0
                    yield
            sweep.pass_bucket(number)
        self.sweeps.remove(sweep)
        for bucket in self._buckets:  # a table never shrinks by itself
            left = list(bucket.items())
            bucket.clear()
            bucket.update(left)
            work += len(bucket) // 16
            if work >= _SWEPT_PER_SLICE:
                work = 0
                yield

    def _put_file(self, entry: Entry, bit: int, file: File) -> None:
        at = rank(entry.disk, bit)
        entry.files = (*entry.files[:at], file, *entry.files[at:])
        entry.disk |= bit
        self.disk.add(entry, bit)

    def _take_files(self, entry: Entry, mask: int) -> None:
        entry.files = tuple(map(entry.file, bits(entry.disk & ~mask)))
        entry.disk &= ~mask
        self.disk.remove(entry, mask)

    def _adopt(self, parent: Entry, entry: Entry) -> None:
        # Only an entry with children could close a cycle, through a bad name or message.
        ancestor: Entry | None = parent if entry.child or parent is entry else None
        while ancestor is not None:
            if ancestor is entry:
                return
            ancestor = ancestor.parent
        entry.parent = parent
        if parent.child is None:
            parent.child = entry
        elif parent.branches is None:
            parent.branches = {entry: None}
        else:
            parent.branches[entry] = None
        if entry.disk:
            self.disk.attach(entry)
        if entry.ram:
            self.ram.attach(entry)
            self.last_resort.note(parent)


def _disown(parent: Entry, entry: Entry) -> None:
    if parent.branches is None:
        parent.child = None
        return
    if parent.child is entry:
        parent.child, _ = parent.branches.popitem()
    else:
        del parent.branches[entry]
    if not parent.branches:
        parent.branches = None
