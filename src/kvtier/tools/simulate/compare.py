"""Runs each policy at each size."""

from collections.abc import Sequence

from msgspec import Struct

from kvtier.core.eviction import POLICIES
from kvtier.tools.simulate.belady import belady_hit_tokens
from kvtier.tools.simulate.offloading import each_setting
from kvtier.tools.simulate.replay import Hits, replay
from kvtier.tools.simulate.trace import Request

POLICY_NAMES = (*POLICIES, "belady", "vllm")


class Result(Struct, omit_defaults=True):
    policy: str
    capacity_tokens: int  # of RAM
    hit_rate: float
    disk_tokens: int = 0
    ram_hit_rate: float | None = None  # given when there is a disk
    # For "vllm", the settings that hit most.
    eviction_policy: str | None = None
    store_threshold: int | None = None


def compare(
    requests: Sequence[Request], policies: Sequence[str], capacities: Sequence[int], disk: int = 0
) -> list[Result]:
    return [_result(requests, policy, ram, disk) for ram in capacities for policy in policies]


def _result(requests: Sequence[Request], policy: str, ram: int, disk: int) -> Result:
    name = threshold = None
    if policy == "vllm":
        settings = each_setting(requests, ram, disk)
        name, threshold, hits = max(settings, key=lambda setting: setting[-1].rate)
    else:
        hits = _hits(requests, policy, ram, disk)
    return Result(policy, ram, hits.rate, disk, hits.ram_rate if disk else None, name, threshold)


def _hits(requests: Sequence[Request], policy: str, ram: int, disk: int) -> Hits:
    if policy in POLICIES:
        return replay(requests, POLICIES[policy](), ram, disk)
    in_ram = belady_hit_tokens(requests, ram)
    # An ideal cache would keep no block in both tiers.
    in_either = belady_hit_tokens(requests, ram + disk) if disk else in_ram
    return Hits(sum(request.prompt_tokens for request in requests), in_ram, in_either - in_ram)
