"""What the hit rate would be with less or more RAM or disk, from live traffic."""

from collections.abc import Callable, Sequence

from kvtier.cache.eviction.base import Policy
from kvtier.cache.eviction.shadow import Shadow

_FACTORS = {"0.5x": 0.5, "1x": 1, "2x": 2, "4x": 4}
_SHADOW_SLOTS = 1024


class Sizing:
    """Runs one sampled shadow for each size. Rates are shares of all prompt tokens so far.

    A "ram" rate counts hits in RAM alone. A "disk" rate counts hits in either tier, and takes
    the smaller tier to hold nothing that the larger lacks.
    """

    def __init__(self, policy: Callable[[], Policy], ram_bytes: int, disk_bytes: int) -> None:
        self._policy = policy()
        self._sizes = {"ram": {name: int(ram_bytes * by) for name, by in _FACTORS.items()}}
        if disk_bytes:
            self._sizes["disk"] = {
                name: max(int(disk_bytes * by), ram_bytes) for name, by in _FACTORS.items()
            }
        capacities = sorted({size for sizes in self._sizes.values() for size in sizes.values()})
        # A ranking of no capacity keeps no shadows of its own.
        self._shadows = {
            size: Shadow(self._policy.ranking(0), size, _SHADOW_SLOTS) for size in capacities
        }
        self._missed_tokens = dict.fromkeys(capacities, 0.0)
        self._chunk_tokens = 0.0
        self._prompt_tokens = 0

    def observe(
        self,
        keys: Sequence[bytes],
        chunk_bytes: int,
        chunk_tokens: float,
        prompt_tokens: int,
        now: float,
    ) -> None:
        """A request arrived. Each key stands for `chunk_bytes` and `chunk_tokens`."""
        self._prompt_tokens += prompt_tokens
        if not keys or chunk_bytes <= 0:
            return
        self._chunk_tokens += len(keys) * chunk_tokens
        visit = self._policy.visit(keys, chunk_bytes, now)
        smaller_missed: Sequence[bytes] = ()
        missed_tokens = 0.0
        for size, shadow in self._shadows.items():
            if keys := shadow.sample(keys, chunk_bytes):
                # Each size is measured by how it differs from the next smaller one on the same
                # keys, so the misses that no size avoids come from the largest sample.
                missed = shadow.serve(keys, chunk_bytes, visit)
                change = len(missed) - len(shadow.sample(smaller_missed, chunk_bytes))
                missed_tokens += (
                    change * chunk_tokens * shadow.entry_bytes(chunk_bytes) / chunk_bytes
                )
                smaller_missed = missed
            self._missed_tokens[size] += missed_tokens

    def estimates(self) -> dict[str, dict[str, float]]:
        if not self._prompt_tokens:
            return {}
        return {
            tier: {name: self._hit_rate(size) for name, size in sizes.items()}
            for tier, sizes in self._sizes.items()
        }

    def _hit_rate(self, size: int) -> float:
        # Misses are scaled up, not hits: those hang on whether a few hot keys are in the sample.
        hit_tokens = self._chunk_tokens - self._missed_tokens[size]
        return min(max(hit_tokens / self._prompt_tokens, 0.0), 1.0)
