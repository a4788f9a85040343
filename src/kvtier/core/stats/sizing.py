"""What the hit rate would be with less or more RAM or disk, from live traffic."""

from collections.abc import Sequence

from kvtier.core.eviction.base import Policy, Visit
from kvtier.core.eviction.shadow import Shadow

_FACTORS = {"0.5x": 0.5, "1x": 1, "2x": 2, "4x": 4}
_SHADOW_SLOTS = 1024


class Sizing:
    """Runs one sampled shadow for each size. Rates are shares of all prompt tokens so far.

    A "ram" rate counts hits in RAM, and on the devices that add up with it. A "disk" rate counts
    hits in either tier, and takes the smaller tier to hold nothing that the larger lacks.
    """

    def __init__(
        self, policy: Policy, ram_bytes: int, disk_bytes: int, device_bytes: int = 0
    ) -> None:
        self.disk_bytes = disk_bytes
        self.device_bytes = device_bytes
        self._sizes = {
            "ram": {name: int(ram_bytes * by) + device_bytes for name, by in _FACTORS.items()}
        }
        if disk_bytes:
            self._sizes["disk"] = {
                name: max(int(disk_bytes * by), ram_bytes) for name, by in _FACTORS.items()
            }
        capacities = sorted({size for sizes in self._sizes.values() for size in sizes.values()})
        # A ranking of no capacity keeps no shadows of its own.
        self._shadows = {
            size: Shadow(policy.ranking(0), size, _SHADOW_SLOTS) for size in capacities
        }
        self._missed = dict.fromkeys(capacities, 0.0)  # tokens, scaled up from the sample
        self._smaller_missed = dict.fromkeys(capacities, 0.0)  # by the next size down, likewise
        self._chunk_tokens = 0.0
        self._prompt_tokens = 0

    def observe(
        self,
        keys: Sequence[bytes],
        chunk_bytes: int,
        chunk_tokens: float,
        prompt_tokens: int,
        visit: Visit,
    ) -> None:
        """The policy has seen a request. Each key stands for `chunk_bytes` and `chunk_tokens`."""
        self._prompt_tokens += prompt_tokens
        if not keys or chunk_bytes <= 0:
            return
        self._chunk_tokens += len(keys) * chunk_tokens
        smaller_missed: Sequence[bytes] = ()
        for size, shadow in self._shadows.items():
            keys = shadow.sample(keys, chunk_bytes)
            if not keys:
                break
            missed = shadow.serve(keys, chunk_bytes, visit)
            tokens = chunk_tokens * shadow.entry_bytes(chunk_bytes) / chunk_bytes
            self._missed[size] += tokens * len(missed)
            self._smaller_missed[size] += tokens * len(shadow.sample(smaller_missed, chunk_bytes))
            smaller_missed = missed

    def estimates(self) -> dict[str, dict[str, float]]:
        if not self._prompt_tokens:
            return {}
        rates = self._hit_rates()
        return {
            tier: {name: rates[size] for name, size in sizes.items()}
            for tier, sizes in self._sizes.items()
        }

    def _hit_rates(self) -> dict[int, float]:
        """Works from misses, since hits hang on whether a few hot keys are in the sample.

        The smallest size has the largest sample. Each other size is measured against the one
        before it on the same keys, which cancels most of the luck of its own sample.
        """
        rates = {}
        missed = self._missed[min(self._missed)]
        for size, smaller_missed in self._smaller_missed.items():
            if smaller_missed:
                missed *= self._missed[size] / smaller_missed
            rates[size] = min(max(self._chunk_tokens - missed, 0) / self._prompt_tokens, 1.0)
        return rates
