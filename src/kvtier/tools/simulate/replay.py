"""Serves a trace from the real index, with no KV behind it. Sizes are in tokens."""

import math
from collections.abc import Sequence

from msgspec import Struct

from kvtier.core.chunk import Chunk, Slot, Visit
from kvtier.core.eviction.base import Policy
from kvtier.core.index import Index, Tier
from kvtier.tools.simulate.trace import Request

_SLOT = Slot(0, 0)
_LEAST_GAP = 0.001  # seconds
_PROMOTE_EVERY = 0.1
_PROMOTE_TICKS = 100  # at most, between two requests


class Hits(Struct):
    """Tokens, by where they were when their request arrived."""

    prompt: int = 0
    ram: int = 0
    disk: int = 0
    promoted: int = 0  # read ahead from disk, whether or not a request came for them

    @property
    def rate(self) -> float:
        return (self.ram + self.disk) / max(self.prompt, 1)

    @property
    def ram_rate(self) -> float:
        return self.ram / max(self.prompt, 1)


class Cache:
    """RAM in front of a disk. Every chunk goes to both, and I/O takes no time."""

    def __init__(self, policy: Policy, ram_tokens: int, disk_tokens: int = 0) -> None:
        self.index = Index(policy, ram_tokens, disk_tokens)
        self.hits = Hits()
        self._now = -math.inf

    def serve(self, request: Request) -> None:
        index, size = self.index, request.block_tokens
        # Traces round their times, but a server takes requests one after another.
        self._now = max(request.time, self._now + _LEAST_GAP)
        visit = index.visit(request.keys, size, self._now)
        chain = self._claim(request.keys, size, visit)
        self.hits.prompt += request.prompt_tokens
        for chunk in chain:
            if index.ram.holds(chunk):
                self.hits.ram += size
            elif index.disk.holds(chunk):
                self.hits.disk += size
            else:
                break
        for tier in (index.ram, index.disk):
            self._store(tier, chain, self._now)
        index.release(chain)

    def promote(self, now: float) -> None:
        """Read into RAM the chains that the policy expects."""
        for key in self.index.policy.expected(now):
            chain: list[Chunk] = []
            chunk = self.index.chunks.get(key)
            while chunk is not None:
                chain.append(self.index.claim(chunk.key, chunk.size, None, chunk.visit))
                chunk = chunk.parent
            on_disk = list(filter(self.index.disk.holds, reversed(chain)))
            self.hits.promoted += self._store(self.index.ram, on_disk, now)
            self.index.release(chain)

    def _claim(self, keys: Sequence[bytes], size: int, visit: Visit) -> list[Chunk]:
        prefix_hashes = zip(keys, [None, *keys], strict=False)
        return [self.index.claim(key, size, parent, visit) for key, parent in prefix_hashes]

    def _store(self, tier: Tier, chain: Sequence[Chunk], now: float) -> int:
        """Add as much of a claimed chain as fits. Gives the tokens added."""
        added = 0
        for chunk in chain:
            if tier.holds(chunk):
                continue
            while tier.used + chunk.size > tier.capacity:
                victim = tier.worst_tail(now, _unclaimed)
                if victim is None:
                    return added
                self._place(tier, victim, held=False)
                tier.remove(victim)
                self.index.prune(victim)
            self._place(tier, chunk, held=True)
            tier.add(chunk)
            added += chunk.size
        return added

    def _place(self, tier: Tier, chunk: Chunk, held: bool) -> None:
        if tier is self.index.ram:
            chunk.slot = _SLOT if held else None
        else:
            chunk.disk = 0 if held else None


def replay(
    requests: Sequence[Request], policy: Policy, ram_tokens: int, disk_tokens: int = 0
) -> Hits:
    cache = Cache(policy, ram_tokens, disk_tokens)
    previous = requests[0].time if requests else 0.0
    for request in requests:
        if disk_tokens:
            gap = request.time - previous
            ticks = min(int(gap / _PROMOTE_EVERY) + 1, _PROMOTE_TICKS)
            for tick in range(ticks):
                cache.promote(previous + gap * tick / ticks)
        cache.serve(request)
        previous = request.time
    return cache.hits


def _unclaimed(chunk: Chunk) -> bool:
    return not chunk.claims
