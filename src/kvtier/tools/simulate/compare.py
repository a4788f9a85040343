"""Runs each policy at each size."""

from collections.abc import Sequence

from msgspec import Struct

from kvtier.core.eviction import POLICIES
from kvtier.tools.simulate.belady import belady_hit_tokens
from kvtier.tools.simulate.replay import Hits, replay
from kvtier.tools.simulate.trace import Request

POLICY_NAMES = (*POLICIES, "belady")


class Result(Struct, omit_defaults=True):
    policy: str
    capacity_tokens: int  # of RAM
    hit_rate: float
    disk_tokens: int = 0
    ram_hit_rate: float | None = None  # given when there is a disk


def compare(
    requests: Sequence[Request], policies: Sequence[str], capacities: Sequence[int], disk: int = 0
) -> list[Result]:
    results = []
    for capacity in capacities:
        for policy in policies:
            hits = _hits(requests, policy, capacity, disk)
            results.append(
                Result(policy, capacity, hits.rate, disk, hits.ram_rate if disk else None)
            )
    return results


def _hits(requests: Sequence[Request], policy: str, ram: int, disk: int) -> Hits:
    if policy in POLICIES:
        return replay(requests, POLICIES[policy](), ram, disk)
    in_ram = belady_hit_tokens(requests, ram)
    # An ideal cache would keep no block in both tiers.
    in_either = belady_hit_tokens(requests, ram + disk) if disk else in_ram
    return Hits(sum(request.prompt_tokens for request in requests), in_ram, in_either - in_ram)
