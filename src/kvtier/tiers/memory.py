"""How much memory this process may still take."""

from pathlib import Path
from typing import NamedTuple

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


class Memory(NamedTuple):
    limit: int
    available: int
    limited_by: str


def measure(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> Memory:
    """The tightest of the machine and of every cgroup above this process."""
    info = _numbers(proc / "meminfo")
    found = [Memory(info["MemTotal:"] * 1024, info["MemAvailable:"] * 1024, "this machine")]
    for line in _read(proc / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        for controller, limit_file, usage_file, reclaimable in _CGROUP_FILES:
            if controller not in controllers.split(","):
                continue
            relative = Path(name.lstrip("/"))
            for level in (relative, *relative.parents):
                folder = cgroups / controller / level
                limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file)
                if limit.isdigit() and usage:
                    stat = _numbers(folder / "memory.stat")
                    used = int(usage) - sum(stat.get(field, 0) for field in reclaimable)
                    found.append(Memory(int(limit), max(0, int(limit) - used), "its cgroup"))
    tightest = min(found, key=lambda memory: memory.available)
    return tightest._replace(limit=min(memory.limit for memory in found))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> dict[str, int]:
    return {fields[0]: int(fields[1]) for fields in map(str.split, _read(path).splitlines())}
