"""Which disk a chunk is written to."""

from collections import OrderedDict

from kvtier.core.index.entry import Entry
from kvtier.core.tiers.disk import DiskState, DiskTier

_REMEMBERED_POSITIONS = 4096


class Stripe:
    """The disks take turns, so that a prefix is later read from all of them at once."""

    stripes = True

    def __init__(self) -> None:
        self._turn = 0

    def choose(self, entry: Entry, disks: list[DiskTier]) -> DiskTier:
        self._turn = (self._turn + 1) % len(disks)
        return min(disks[self._turn :] + disks[: self._turn], key=_backlog)


class ByPrefix(Stripe):
    """A prompt stays on one disk, so that a lost disk takes only its own prompts with it.

    Where prompts part, the later ones go to other disks, or a shared opening would draw all to one.
    """

    stripes = False

    def __init__(self) -> None:
        super().__init__()
        self._chosen: OrderedDict[Entry, int] = OrderedDict()  # for files not yet written

    def choose(self, entry: Entry, disks: list[DiskTier]) -> DiskTier:
        position = entry.position
        number, parent = self._disk_of(position), position.parent
        if number is None and parent is not None and parent.child is position:
            number = self._disk_of(parent)
        chosen = next((disk for disk in disks if disk.number == number), None)
        chosen = chosen or super().choose(entry, disks)
        self._chosen[position] = chosen.number
        if len(self._chosen) > _REMEMBERED_POSITIONS:
            self._chosen.popitem(last=False)
        return chosen

    def _disk_of(self, position: Entry) -> int | None:
        return position.files[0].disk if position.files else self._chosen.get(position)


def _backlog(disk: DiskTier) -> tuple[bool, int]:
    return disk.state is not DiskState.READY, len(disk.queue) // disk.write_depth


PLACEMENTS = {"stripe": Stripe, "prefix": ByPrefix}
