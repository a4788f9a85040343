"""Models of vLLM's own offloading cache, for requests served one at a time. Sizes are in tokens."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence, Set
from itertools import takewhile

from kvtier.tools.simulate.replay import Hits
from kvtier.tools.simulate.trace import Request

_TRACKED_KEYS = 64_000  # vLLM's default `max_tracker_size`


class _Queue:
    """Blocks with their sizes, oldest first."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[bytes, int] = OrderedDict()
        self.tokens = 0

    def push(self, key: bytes, size: int) -> None:
        self.tokens += size - self.sizes.pop(key, 0)
        self.sizes[key] = size

    def pop(self, key: bytes) -> int:
        size = self.sizes.pop(key, 0)
        self.tokens -= size
        return size

    def pop_oldest(self) -> tuple[bytes, int]:
        key = next(iter(self.sizes))
        return key, self.pop(key)


class _Sightings:
    """How often each recent key has been offered."""

    def __init__(self, tracked: int) -> None:
        self._tracked = tracked
        self.counts: OrderedDict[bytes, int] = OrderedDict()

    def note(self, keys: Sequence[bytes]) -> None:
        counts = self.counts
        seen = [key for key in keys if key in counts]
        new = [key for key in keys if key not in counts][: self._tracked - len(seen)]
        for key in (*seen, *new):
            counts[key] = counts.pop(key, 0) + 1
        while len(counts) > self._tracked:
            counts.popitem(last=False)


class Offloading(ABC):
    """Stores a block at its `threshold`th sighting. It knows no prefixes, so may strand a tail."""

    def __init__(self, capacity: int, threshold: int, tracked: int = _TRACKED_KEYS) -> None:
        self._capacity = capacity
        self._threshold = threshold
        self._sightings = _Sightings(tracked)

    def serve(self, keys: Sequence[bytes], size: int) -> list[bool]:
        """Tells which of the blocks were cached."""
        cached = list(map(self._has, keys))
        reused = {key for key, found in zip(keys, cached, strict=True) if found}
        missed = [key for key in keys if key not in reused]
        if self._threshold > 1:
            self._sightings.note(keys)
            missed = [k for k in missed if self._sightings.counts.get(k, 0) >= self._threshold]
        stored = missed[: self._capacity // size - len(reused)]
        kept = reused.union(stored)
        self._use([key for key in reversed(keys) if key in kept], reused, missed, size)
        return cached

    @abstractmethod
    def _has(self, key: bytes) -> bool: ...

    @abstractmethod
    def _use(
        self, tail_first: Sequence[bytes], reused: Set[bytes], missed: Sequence[bytes], size: int
    ) -> None:
        """Make these blocks the newest, and evict others for them."""


class LruOffloading(Offloading):
    def __init__(self, capacity: int, threshold: int, tracked: int = _TRACKED_KEYS) -> None:
        super().__init__(capacity, threshold, tracked)
        self._blocks = _Queue()

    def _has(self, key: bytes) -> bool:
        return key in self._blocks.sizes

    def _use(
        self, tail_first: Sequence[bytes], reused: Set[bytes], missed: Sequence[bytes], size: int
    ) -> None:
        for key in tail_first:
            self._blocks.push(key, size)
        while self._blocks.tokens > self._capacity:
            self._blocks.pop_oldest()


class ArcOffloading(Offloading):
    """ARC (Megiddo and Modha, FAST 2003), but as in vLLM a ghost returns as a block used once."""

    def __init__(self, capacity: int, threshold: int, tracked: int = _TRACKED_KEYS) -> None:
        super().__init__(capacity, threshold, tracked)
        self._once, self._often = _Queue(), _Queue()
        self._once_ghosts, self._often_ghosts = _Queue(), _Queue()
        self._target = 0.0  # for the blocks used once

    def _has(self, key: bytes) -> bool:
        return key in self._once.sizes or key in self._often.sizes

    def _use(
        self, tail_first: Sequence[bytes], reused: Set[bytes], missed: Sequence[bytes], size: int
    ) -> None:
        for key in reversed(missed):
            self._adapt(key, size)
        # Taken out, the request's own blocks cannot be victims.
        own_once = sum(map(self._once.pop, reused))
        for key in reused:
            self._often.pop(key)
        self._evict(self._capacity - len(tail_first) * size, self._target // size * size - own_once)
        for key in tail_first:
            if key in reused:
                self._often.push(key, size)
            else:
                self._once.push(key, size)
                self._once_ghosts.pop(key)
                self._often_ghosts.pop(key)

    def _adapt(self, key: bytes, size: int) -> None:
        once, often = self._once_ghosts, self._often_ghosts
        if key in once.sizes:
            step = size * max(1, often.tokens / once.tokens)
            self._target = min(self._target + step, self._capacity // size * size)
            once.push(key, size)
        elif key in often.sizes:
            self._target = max(self._target - size * max(1, once.tokens / often.tokens), 0)
            often.push(key, size)

    def _evict(self, room: int, target: float) -> None:
        once, often = self._once, self._often
        while once.tokens + often.tokens > room:
            if once.tokens and (once.tokens >= target or not often.tokens):
                self._once_ghosts.push(*once.pop_oldest())
            else:
                self._often_ghosts.push(*often.pop_oldest())
        for ghosts in (self._once_ghosts, self._often_ghosts):
            while ghosts.tokens > self._capacity:
                ghosts.pop_oldest()


MODELS = {"lru": LruOffloading, "arc": ArcOffloading}
THRESHOLDS = (1, 2)


def each_setting(
    requests: Sequence[Request], ram_tokens: int, disk_tokens: int = 0
) -> Iterator[tuple[str, int, Hits]]:
    """The policy, the store threshold, and what they hit. A disk is a second such cache."""
    for name, model in MODELS.items():
        for threshold in THRESHOLDS:
            disk = model(disk_tokens, threshold) if disk_tokens else None
            yield name, threshold, _replay(requests, model(ram_tokens, threshold), disk)


def _replay(requests: Sequence[Request], ram: Offloading, disk: Offloading | None) -> Hits:
    hits = Hits()
    for request in requests:
        size = request.block_tokens
        in_ram = ram.serve(request.keys, size)
        on_disk = disk.serve(request.keys, size) if disk else in_ram
        prefix = [found for found, _ in takewhile(any, zip(in_ram, on_disk, strict=True))]
        hits.prompt += request.prompt_tokens
        hits.ram += size * prefix.count(True)
        hits.disk += size * prefix.count(False)
    return hits
