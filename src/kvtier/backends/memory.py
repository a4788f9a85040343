"""How much memory this process may still take."""

import re
from pathlib import Path
from typing import NamedTuple

from kvtier.backends import numa
from kvtier.protocol.limits import ulimit
from kvtier.settings.cgroups import CGROUPS, cgroup_limits

_SPARE_FIELDS = ("MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:")
_COUNTED_BY = {"-v": "VmSize", "-d": "VmData"}


class Memory(NamedTuple):
    limit: int
    available: int
    limited_by: str


def measure(proc: Path = numa.PROC, cgroups: Path = CGROUPS, nodes: Path = numa.NODES) -> Memory:
    """The tightest of the machine, the pool's NUMA nodes and every cgroup above this process."""
    info = _numbers(proc / "meminfo")
    found = [Memory(info["MemTotal:"] * 1024, info["MemAvailable:"] * 1024, "this machine")]
    placement = numa.find(proc, nodes)
    if placement.pool != placement.machine:
        found.append(_of_nodes(nodes, placement.pool, info))
    for limit in cgroup_limits(proc, cgroups):
        found.append(Memory(limit.size, max(0, limit.size - limit.used), "its cgroup"))
    tightest = min(found, key=lambda memory: memory.available)
    return tightest._replace(limit=min(memory.limit for memory in found))


def left_under(flag: str) -> int | None:
    """The bytes that `ulimit -v` or `ulimit -d` still allows. None if it is unlimited."""
    limit = ulimit(flag)
    if limit is None:
        return None
    used = re.search(rf"{_COUNTED_BY[flag]}:\s*(\d+)", _read(numa.PROC / "self/status"))
    return max(0, limit - int(used[1]) * 1024) if used else limit


def _of_nodes(folder: Path, nodes: set[int], machine: dict[str, int]) -> Memory:
    """A node has no MemAvailable. To be safe, these bear all that the kernel keeps in reserve."""
    infos = [_numbers(folder / f"node{node}/meminfo", skip=2) for node in nodes]
    reserve = max(0, _spare(machine) - machine["MemAvailable:"])
    total = sum(info["MemTotal:"] for info in infos)
    available = max(0, sum(map(_spare, infos)) - reserve)
    return Memory(total * 1024, available * 1024, f"this machine ({numa.describe(nodes)} only)")


def _spare(info: dict[str, int]) -> int:
    return sum(info.get(field, 0) for field in _SPARE_FIELDS)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path, skip: int = 0) -> dict[str, int]:
    rows = (line.split()[skip:] for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if row}
