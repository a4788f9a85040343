"""Tells the engines that publish KV events where the chunks that they ask about are, and go."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvtier.core.chores import Chore, Chores
from kvtier.core.effects import Effects
from kvtier.core.index.entry import Entry
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.index.shards import ShardSet
from kvtier.core.index.tenants import Tenant
from kvtier.core.requests.engine import Engine
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import (
    EXPECTED,
    IN_RAM,
    IN_REMOTE,
    MAX_WATCHED_TOKENS,
    ON_DISK,
    REMOTE,
    Located,
    Watch,
)

_POSITIONS_PER_SLICE = 256


@dataclass(eq=False)
class _Watcher:
    engine: str
    peer: int
    shards: ShardSet  # of full attention
    told: OrderedDict[bytes, int] = field(default_factory=OrderedDict)  # the latest asked for last
    due: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # these may have moved
    all_due: bool = False


class Watches(IndexListener):
    """It hears from the index only while an engine watches."""

    def __init__(self, storage: Storage, chores: Chores, effects: Effects) -> None:
        self._watchers: dict[Engine, _Watcher] = {}
        # The index forgets an entry that only the remote store has. These stay while it is trusted.
        self._in_remote: OrderedDict[bytes, Entry] = OrderedDict()
        self._storage = storage
        self._chores = chores
        self._effects = effects

    def begin(self, engine: Engine, watch: Watch, now: float) -> None:
        peer, shape, prefix_hashes = engine.scheduler, engine.shape, watch.prefix_hashes
        assert peer is not None
        if shape is None or not shape.full.shards:
            nowhere = bytes(len(prefix_hashes))
            self._effects.send(peer, Located(prefix_hashes, nowhere, watch.number))
            return
        watcher = self._watchers.setdefault(engine, _Watcher(engine.id, peer, shape.full))
        watcher.shards = shape.full
        self._storage.index.observer = self
        asked = set(prefix_hashes)
        parents = filter(None, map(self._parent_of, prefix_hashes))
        self._tell_moves(watcher, (each for each in parents if each not in asked), now)
        found = bytes(self._places(watcher, each, now) for each in prefix_hashes)
        for prefix_hash, places in zip(prefix_hashes, found, strict=True):
            watcher.told.pop(prefix_hash, None)
            if places:
                watcher.told[prefix_hash] = places
        self._effects.send(peer, Located(prefix_hashes, found, watch.number))
        excess = len(watcher.told) - MAX_WATCHED_TOKENS // shape.geometry.chunk_tokens
        if excess > 0:
            oldest = [watcher.told.popitem(last=False)[0] for _ in range(excess)]
            self._effects.send(peer, Located(oldest, bytes(excess)))

    def end(self, engine: Engine) -> None:
        self._watchers.pop(engine, None)
        if not self._watchers:
            self._storage.index.observer = None

    def note(self, prefix_hashes: Sequence[bytes]) -> None:
        """These may have moved."""
        for watcher in self._watchers.values():
            for prefix_hash in prefix_hashes:
                if prefix_hash in watcher.told:
                    watcher.due[prefix_hash] = None

    def forget_remote(self, tenant: Tenant | None = None) -> None:
        """The remote store is being cleared, or this tenant erased from it."""
        if self._in_remote:
            self._chores.add(self._forget_each(list(self._in_remote.values()), tenant))

    def tick(self, now: float) -> None:
        for _ in range(min(len(self._in_remote), _POSITIONS_PER_SLICE)):
            entry = next(iter(self._in_remote.values()))
            if self._remote_has(entry, now):
                return
            self._forget(entry)

    def advance(self, now: float) -> bool:
        """Tell each engine of a slice of its moves. True if there may be more."""
        more = False
        for watcher in self._watchers.values():
            if watcher.all_due:
                watcher.all_due = False
                self._chores.add(self._note_each(watcher))
            if watcher.due:
                count = min(len(watcher.due), _POSITIONS_PER_SLICE // len(self._watchers) + 1)
                due = [watcher.due.popitem(last=False)[0] for _ in range(count)]
                self._tell_moves(watcher, due, now)
                more |= bool(watcher.due)
        return more

    def added(self, entry: Entry, mask: int, level: int) -> None:
        self.note([entry.prefix_hash])
        is_watched = any(entry.prefix_hash in each.told for each in self._watchers.values())
        if level == REMOTE and is_watched and entry.position is entry:
            self._in_remote[entry.prefix_hash] = entry
            self._in_remote.move_to_end(entry.prefix_hash)

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        self.note([entry.prefix_hash])

    def delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        self.note([entry.prefix_hash])

    def all_changed(self) -> None:
        for watcher in self._watchers.values():
            watcher.all_due = True

    def _tell_moves(self, watcher: _Watcher, prefix_hashes: Iterable[bytes], now: float) -> None:
        moved: dict[bytes, int] = {}
        for prefix_hash in prefix_hashes:
            moved.update(reversed(self._take_moves(watcher, prefix_hash, now)))
        if moved:
            self._effects.send(watcher.peer, Located(list(moved), bytes(moved.values())))

    def _take_moves(
        self, watcher: _Watcher, prefix_hash: bytes | None, now: float
    ) -> list[tuple[bytes, int]]:
        """A chunk's move, then those of its ancestors that a router has to hear of before it."""
        moves = []
        while prefix_hash is not None and prefix_hash in watcher.told:
            earlier, places = watcher.told[prefix_hash], self._places(watcher, prefix_hash, now)
            if places != earlier:
                moves.append((prefix_hash, places))
                watcher.told[prefix_hash] = places
            if not places:
                del watcher.told[prefix_hash]
            # A router drops a chunk that comes to a tier where it does not know the parent.
            prefix_hash = self._parent_of(prefix_hash) if places & ~earlier else None
        return moves

    def _parent_of(self, prefix_hash: bytes) -> bytes | None:
        entry = self._storage.index.get(prefix_hash)
        return entry.parent.prefix_hash if entry and entry.parent else None

    def _places(self, watcher: _Watcher, prefix_hash: bytes, now: float) -> int:
        storage, places = self._storage, 0
        # A router would lose the place of a chunk that left RAM and came back after its parent.
        if copy := storage.ram.devices.copies.get(prefix_hash):
            places = IN_RAM if copy.engine == watcher.engine else EXPECTED
        entry = storage.index.get(prefix_hash)
        if entry is not None:
            storage.index.catch_up(entry)
        elif prefix_hash in self._in_remote:
            entry = self._in_remote[prefix_hash]
        else:
            return places
        wanted, on_disk = watcher.shards[entry.table], entry.disk
        for disk in storage.disks.tiers:
            if disk.degraded:
                on_disk &= ~disk.out_of_reach(entry)
        if not wanted & ~entry.ram:
            places |= IN_RAM
        if not wanted & ~on_disk:
            places |= ON_DISK
        if not wanted & ~self._remote_has(entry, now):
            places |= IN_REMOTE
            self._in_remote[prefix_hash] = entry
        # A worker's word that it has copied may come after its scheduler's question.
        if not places and (wanted & (entry.ram | entry.disk) or entry in storage.ram.fills):
            return EXPECTED
        return places

    def _remote_has(self, entry: Entry, now: float) -> int:
        remote = self._storage.remote
        return remote.has(entry, now) if remote else 0

    def _forget(self, entry: Entry) -> None:
        self._in_remote.pop(entry.prefix_hash, None)
        self.note([entry.prefix_hash])

    def _forget_each(self, entries: list[Entry], tenant: Tenant | None) -> Chore:
        for at in range(0, len(entries), _POSITIONS_PER_SLICE):
            for entry in entries[at : at + _POSITIONS_PER_SLICE]:
                if tenant is None or entry.tenant is tenant:
                    self._forget(entry)
            yield

    def _note_each(self, watcher: _Watcher) -> Chore:
        prefix_hashes = list(watcher.told)
        for at in range(0, len(prefix_hashes), _POSITIONS_PER_SLICE):
            watcher.due.update(dict.fromkeys(prefix_hashes[at : at + _POSITIONS_PER_SLICE]))
            yield
