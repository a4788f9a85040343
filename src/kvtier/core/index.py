"""Which chunks exist, which tier holds each, and which is to go next."""

from collections.abc import Callable, Iterable, Sequence

from kvtier.core.chunk import Chunk, Visit
from kvtier.core.eviction.base import Policy, Ranking


class Tier:
    """The chunks of one tier as a forest of prefixes. Only tails are ranked for eviction."""

    def __init__(
        self, name: str, capacity: int, ranking: Ranking, holds: Callable[[Chunk], bool]
    ) -> None:
        self.name = name
        self.capacity = capacity
        self.holds = holds
        self.used = 0
        self.count = 0
        self._ranking = ranking
        self._children = f"{name}_children"

    def add(self, chunk: Chunk) -> None:
        """Call after setting the chunk's place in this tier."""
        self.used += chunk.size
        self.count += 1
        if not getattr(chunk, self._children):
            self._ranking.add(chunk)
        if (parent := chunk.parent) and self._count_child(parent, 1) == 1 and self.holds(parent):
            self._ranking.discard(parent)

    def remove(self, chunk: Chunk) -> None:
        """Call after unsetting the chunk's place in this tier."""
        self.used -= chunk.size
        self.count -= 1
        if not getattr(chunk, self._children):
            self._ranking.discard(chunk)
        if (parent := chunk.parent) and self._count_child(parent, -1) == 0 and self.holds(parent):
            self._ranking.add(parent)

    def worst_tail(self, now: float, evictable: Callable[[Chunk], bool]) -> Chunk | None:
        return self._ranking.worst(now, evictable)

    def behind_busy_tail(self, evictable: Callable[[Chunk], bool]) -> Chunk | None:
        """The last evictable chunk of some prefix, so that a long one can stream through."""
        for tail in self._ranking:
            chunk = tail.parent
            while chunk is not None and self.holds(chunk):
                if evictable(chunk):
                    return chunk
                chunk = chunk.parent
        return None

    def _count_child(self, parent: Chunk, change: int) -> int:
        count: int = getattr(parent, self._children) + change
        setattr(parent, self._children, count)
        return count


class Index:
    """A chunk stays indexed while a tier holds it, it is claimed, or it has indexed children."""

    def __init__(self, policy: Policy, ram_bytes: int, disk_bytes: int) -> None:
        self.policy = policy
        self.chunks: dict[bytes, Chunk] = {}
        self.losses = 0  # rises whenever a chunk that was counted on may have gone
        self.ram = Tier("ram", ram_bytes, policy.ranking(ram_bytes), _in_ram)
        self.disk = Tier("disk", disk_bytes, policy.ranking(disk_bytes), _on_disk)

    def visit(self, keys: Sequence[bytes], chunk_bytes: int, now: float) -> Visit:
        """Tell the policy of a request, and mark its chain as used."""
        visit = self.policy.visit(keys, chunk_bytes, now)
        for chunk in filter(None, map(self.chunks.get, keys)):
            chunk.visit = visit
        return visit

    def find(self, keys: Sequence[bytes]) -> list[Chunk | None]:
        """Fastest if each key's parent comes before it: a large table misses the CPU's caches."""
        look_up, chunk = self.chunks.get, None
        found = [
            chunk := up if chunk and (up := chunk.parent) and up.key == key else look_up(key)
            for key in reversed(keys)
        ]
        return found[::-1]

    def claim(self, key: bytes, size: int, parent_key: bytes | None, visit: Visit) -> Chunk:
        """The chunk of this key, indexed if it was not, and kept so until `release`."""
        chunk = self._entry(key, visit)
        chunk.claims += 1
        if not chunk.size:
            chunk.size = size
            if parent_key is not None:
                self._adopt(self._entry(parent_key, visit), chunk)
        return chunk

    def release(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.claims -= 1
            if chunk.slot is None and chunk.disk is None:
                self.prune(chunk)

    def prune(self, chunk: Chunk | None) -> None:
        """Forget a chunk that nothing holds, and the ancestors that only it kept."""
        while chunk is not None and not (
            chunk.claims or chunk.children or _in_ram(chunk) or _on_disk(chunk)
        ):
            del self.chunks[chunk.key]
            parent, chunk.parent = chunk.parent, None
            if parent is not None:
                parent.children -= 1
            chunk = parent

    def _entry(self, key: bytes, visit: Visit) -> Chunk:
        chunk = self.chunks.get(key)
        if chunk is None:
            chunk = self.chunks[key] = Chunk(key, visit)
        return chunk

    @staticmethod
    def _adopt(parent: Chunk, child: Chunk) -> None:
        # Only a child that has children of its own could close a cycle, through a bad file name.
        ancestor = parent if child.children or parent is child else None
        while ancestor is not None:
            if ancestor is child:
                return
            ancestor = ancestor.parent
        child.parent = parent
        parent.children += 1


def _in_ram(chunk: Chunk) -> bool:
    return chunk.slot is not None


def _on_disk(chunk: Chunk) -> bool:
    return chunk.disk is not None
