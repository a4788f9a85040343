"""Belady's rule, which knows the future: evict the block whose next use is furthest away."""

import heapq
from collections.abc import Sequence

from kvtier.tools.simulate.trace import Request


def belady_hit_tokens(requests: Sequence[Request], capacity_tokens: int) -> int:
    """The most hits that any policy could get without reading ahead from another tier."""
    cached: dict[bytes, int] = {}  # and the request that uses each next
    furthest: list[tuple[int, int, bytes, int]] = []
    used = hits = 0
    for request, next_uses in zip(requests, _next_uses(requests), strict=True):
        size = request.block_tokens
        for depth, (key, next_use) in enumerate(zip(request.keys, next_uses, strict=True)):
            # No block is used sooner than its parent, and ties go deepest first. So tails go
            # first, and whatever is cached is part of an unbroken prefix.
            if key in cached:
                hits += size
            else:
                used += size
            cached[key] = next_use
            heapq.heappush(furthest, (-next_use, -depth, key, size))
        while used > capacity_tokens:
            rank, _, key, size = heapq.heappop(furthest)
            if cached.get(key) == -rank:
                del cached[key]
                used -= size
    return hits


def _next_uses(requests: Sequence[Request]) -> list[list[int]]:
    never = len(requests)
    upcoming: dict[bytes, int] = {}
    next_uses = []
    for number in reversed(range(never)):
        keys = requests[number].keys
        next_uses.append([upcoming.get(key, never) for key in keys])
        upcoming.update(dict.fromkeys(keys, number))
    return next_uses[::-1]
