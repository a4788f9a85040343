"""What the engines' devices hold. With no disk, RAM gives its own copies of that up first."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Entry
from kvtier.core.index.index import Index

_MOST_TRIED = 64
_MOST_ELSEWHERE = 0.1
_REMEMBERED_LOOKUPS = 200


class DeviceCopy(NamedTuple):
    engine: str
    visit: Visit  # its entry may be gone by the time that it is written back
    stored: float = 0.0  # likewise


class Devices:
    def __init__(self, index: Index) -> None:
        self.copies: dict[bytes, DeviceCopy] = {}  # by prefix hash
        self._index = index
        self._duplicates: OrderedDict[Entry, None] = OrderedDict()  # the latest to come last
        # Positions of recent lookups: those that only another engine's device had, and the rest.
        self._elsewhere = self._local = 0.0

    def add(self, prefix_hashes: Iterable[bytes], copy: DeviceCopy) -> None:
        for prefix_hash in prefix_hashes:
            entry, earlier = self._index.get(prefix_hash), self.copies.get(prefix_hash, copy)
            stored = entry.stored if entry is not None and entry.ram else earlier.stored
            self.copies[prefix_hash] = copy._replace(stored=stored) if stored else copy
            if entry is not None and entry.ram:
                self._duplicates[entry] = None
                self._duplicates.move_to_end(entry)

    def remove(self, prefix_hashes: Iterable[bytes], engine: str) -> list[bytes]:
        """Gives those that RAM does not have either."""
        lost = []
        for prefix_hash in prefix_hashes:
            copy, entry = self.copies.get(prefix_hash), self._index.get(prefix_hash)
            if copy is None or copy.engine != engine:
                continue
            del self.copies[prefix_hash]
            if entry is None or not entry.ram:
                lost.append(prefix_hash)
            else:
                self.unmark_duplicate(entry)
        return lost

    def clear(self) -> None:
        self.copies, self._duplicates = {}, OrderedDict()

    def unmark_duplicate(self, entry: Entry) -> None:
        """RAM's copy is about to be the only one, or has gone."""
        self._duplicates.pop(entry, None)

    def end_of_run(self, prefix_hashes: Sequence[bytes], start: int, stop: int) -> int:
        """Where the positions that devices hold end, going on from `start`."""
        while start < stop and prefix_hashes[start] in self.copies:
            start += 1
        return start

    def observe(self, prefix_hashes: Sequence[bytes], on_device: int, engine: str) -> None:
        """A request that comes to another engine than its last turn did needs RAM's copy."""
        if not self.copies:
            return
        end = self.end_of_run(prefix_hashes, on_device, len(prefix_hashes))
        local, elsewhere = len(prefix_hashes), 0
        if end > on_device and self.copies[prefix_hashes[end - 1]].engine != engine:
            local, elsewhere = on_device, end - on_device
        kept = 1 - 1 / _REMEMBERED_LOOKUPS
        self._local = self._local * kept + local
        self._elsewhere = self._elsewhere * kept + elsewhere

    def victim(self, visit: Visit, evictable: Callable[[Entry], bool]) -> Entry | None:
        """The one that the device will keep the longest. No request takes from its own prefix."""
        if self._elsewhere > _MOST_ELSEWHERE * self._local:
            return None
        for _ in range(min(len(self._duplicates), _MOST_TRIED)):
            entry = next(reversed(self._duplicates))
            if entry.visit is not visit and not entry.is_held and evictable(entry):
                return entry
            self._duplicates.move_to_end(entry, last=False)
        return None
