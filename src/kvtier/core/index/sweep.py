"""A change to every entry that takes effect at once, and is carried out in slices."""

from collections.abc import Callable

from kvtier.core.index.entry import Entry

BUCKETS = 256


class Sweep:
    """Entries that are used before their turn are changed then, and only once."""

    def __init__(self, change: Callable[[Entry], None]) -> None:
        self._change = change
        self._changed: dict[int, set[Entry]] = {bucket: set() for bucket in range(BUCKETS)}

    def apply(self, entry: Entry) -> None:
        changed = self._changed.get(entry.prefix_hash[0])
        if changed is not None and entry not in changed:
            changed.add(entry)
            self._change(entry)

    def pass_bucket(self, bucket: int) -> None:
        del self._changed[bucket]
