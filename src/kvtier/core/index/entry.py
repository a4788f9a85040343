"""What the index knows about one position in a prefix."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, IntEnum, auto

from msgspec import Struct

from kvtier.core.eviction.base import Ranked
from kvtier.core.index.shards import Shard, ShardTable
from kvtier.core.index.tenants import Tenant

# There are millions of these, and a pass of the collector over them would stall the loop. So it is
# told to skip them, and their cycles are undone by `Index.prune` and `Holds.release`.


class SlotState(Enum):
    READING = auto()  # from a lower tier
    STORING = auto()  # from a device
    READY = auto()  # it is a chunk's place in RAM
    DROPPED = auto()  # it is reused as soon as its last pin has gone


class Slot(Struct, eq=False, gc=False):
    """A range of the pool."""

    offset: int
    size: int
    state: SlotState = SlotState.DROPPED
    pins: int = 0
    must_scrub: bool = False  # its bytes are not to be kept once it is free


class File(Struct, frozen=True, gc=False):
    disk: int
    parent_key: bytes | None = None  # the one in its name, unless that is `Chunk.parent_key`
    tenant: bytes | None = None  # likewise, unless that is its entry's. Old files have none


class Trust(Struct, frozen=True, gc=False):
    """The chunks of an entry that the remote store is taken to have."""

    mask: int
    until: float
    confirmed: int  # of those, the ones that it has been seen to have since that outage
    outage: int  # how many the store had had by then
    refilled: bool = False  # it has lost some lately, and has been given them again


class Strength(IntEnum):
    KEEP = auto()  # stays indexed and on disk, and leaves RAM only if nothing else can
    RESERVE = auto()  # stays in RAM
    PIN = auto()  # and its slot is neither moved nor reused, even after a clear


class Account(Struct, eq=False, gc=False):
    """Pays for reserved chunks. A chunk that several want is charged to the first."""

    charged: int = 0


class Claim(Struct, frozen=True, gc=False):
    account: Account | None
    mask: int


class Hold(Struct, eq=False, gc=False):
    """An owner's hold on `entries[start:stop]`. Only `Holds` changes it."""

    owner: object
    strength: Strength
    entries: Sequence[Entry]
    masks: Sequence[int] = ()  # the chunks of each entry; a KEEP is for all of them
    account: Account | None = None
    slot: Slot | None = None  # a pin's
    start: int = 0
    stop: int = 0


class Entry(Ranked, eq=False, gc=False):
    """A position, with the chunks of all shards. A set of them is a mask of `table`'s bits."""

    table: ShardTable
    tenant: Tenant
    parent: Entry | None = None
    child: Entry | None = None  # most positions have one
    branches: dict[Entry, None] | None = None  # and these are the others
    # Its window and recurrent chunks. Only a hit that ends near here needs them, so they hang on
    # the position as a leaf, which is used and evicted on its own.
    windows: Entry | None = None

    ram: int = 0
    _slots: Slot | tuple[Slot, ...] = ()  # a tuple of one would add a tenth to the index at TP=1
    disk: int = 0
    files: tuple[File, ...] = ()  # one for each bit of `disk`
    remote: Trust | None = None
    ram_children: int = 0
    disk_children: int = 0
    stored: float = 0.0  # the Unix time of its oldest chunk, if there is an age limit

    holds: dict[Hold, None] | None = None  # those that keep it
    reserved: dict[Claim, int] | None = None  # how many stronger holds have each claim

    def __repr__(self) -> str:
        """The default follows every link, along every path, until memory runs out."""
        return f"Entry({self.prefix_hash.hex()}, ram={self.ram:#b}, disk={self.disk:#b})"

    @property
    def slots(self) -> tuple[Slot, ...]:
        """One for each bit of `ram`."""
        return self._slots if isinstance(self._slots, tuple) else (self._slots,)

    @slots.setter
    def slots(self, slots: tuple[Slot, ...]) -> None:
        self._slots = slots[0] if len(slots) == 1 else slots

    @property
    def position(self) -> Entry:
        """Itself, or for a leaf of windows the entry that it hangs on."""
        if self.parent is not None and self.parent.windows is self:
            return self.parent
        return self

    @property
    def is_held(self) -> bool:
        return self.holds is not None or self.reserved is not None

    @property
    def idle(self) -> int:
        """Its chunks in RAM that may be evicted."""
        mask = self.ram
        for claim in self.reserved or ():
            mask &= ~claim.mask
        return mask

    def slot(self, bit: int) -> Slot:
        slots = self._slots
        return slots[rank(self.ram, bit)] if isinstance(slots, tuple) else slots

    def file(self, bit: int) -> File:
        return self.files[rank(self.disk, bit)]


class Chunk(Struct, frozen=True, gc=False):
    """One shard's share of an entry."""

    entry: Entry
    bit: int

    @property
    def shard(self) -> Shard:
        return self.entry.table.shard(self.bit)

    @property
    def key(self) -> bytes:
        return self.entry.prefix_hash + self.shard.id

    @property
    def parent_key(self) -> bytes:
        """The same shard's key at the position before."""
        parent = self.entry.position.parent
        return b"" if parent is None else parent.prefix_hash + self.shard.id

    @property
    def in_ram(self) -> bool:
        return bool(self.entry.ram & self.bit)

    @property
    def on_disk(self) -> bool:
        return bool(self.entry.disk & self.bit)


def rank(mask: int, bit: int) -> int:
    """How many of the mask's bits come before this one."""
    return (mask & (bit - 1)).bit_count()
