"""What leaves RAM when every tail there is held."""

from kvtier.core.index.entry import Entry, Hold


class LastResort:
    """Knows the deepest entry of each run that has idle chunks, so that it never searches.

    Whoever may have made an entry the end of such a run calls `note`. Notes that have become
    untrue are dropped when their turn comes.
    """

    def __init__(self) -> None:
        self.on_disk: dict[Entry, None] = {}  # evicting these loses nothing
        self.tails: dict[Entry, None] = {}  # these shorten a hit
        self.inner: dict[Entry, None] = {}  # and these cut a prefix in two

    def note(self, entry: Entry) -> None:
        self.forget(entry)
        if not entry.ram or not entry.idle:
            return
        kind = self._kind(entry)
        if kind is not None:
            kind[entry] = None
        # The run now goes on below the parent.
        if entry.parent is not None:
            self.inner.pop(entry.parent, None)
            if kind is None or kind is self.on_disk:
                self.on_disk.pop(entry.parent, None)

    def forget(self, entry: Entry) -> None:
        self.on_disk.pop(entry, None)
        self.tails.pop(entry, None)
        self.inner.pop(entry, None)

    def victim(self, store: Hold | None) -> Entry | None:
        """The latest noted goes first. A store harms neither its own prefix nor a longer one."""
        victim = self.harmless_victim() or self._take(self.tails, store)
        if victim is None and store is None:
            return self._take(self.inner, None)
        return victim

    def harmless_victim(self) -> Entry | None:
        return self._take(self.on_disk, None)

    def _take(self, kind: dict[Entry, None], spared: Hold | None) -> Entry | None:
        victim, passed = None, []
        while kind and victim is None:
            entry, _ = kind.popitem()
            if not entry.idle or self._kind(entry) is not kind:
                self.note(entry)
            elif entry.holds and spared in entry.holds:
                passed.append(entry)
            else:
                victim = entry
        kind.update(dict.fromkeys(reversed(passed)))
        return victim

    def _kind(self, entry: Entry) -> dict[Entry, None] | None:
        if not (entry.ram_children or entry.is_held):
            return None  # it is ranked
        if not entry.idle & ~entry.disk:
            return self.on_disk
        return self.inner if entry.ram_children else self.tails
