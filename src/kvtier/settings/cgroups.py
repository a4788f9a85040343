"""The memory limits of this process's cgroups, of either version."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUPS = Path("/sys/fs/cgroup")
_FILES = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


class Limit(NamedTuple):
    size: int
    used: int  # without the page cache, which the kernel would give up


def cgroup_limits(proc: Path = Path("/proc"), root: Path = CGROUPS) -> Iterator[Limit]:
    """Of its own cgroup, and of every one above it."""
    for line in _read(proc / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        for controller, limit_file, usage_file, reclaimable in _FILES:
            if controller not in controllers.split(","):
                continue
            relative = Path(name.lstrip("/"))
            for level in (relative, *relative.parents):
                folder = root / controller / level
                limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file)
                if limit.isdigit() and usage:
                    rows = map(str.split, _read(folder / "memory.stat").splitlines())
                    cached = sum(int(size) for field, size in rows if field in reclaimable)
                    yield Limit(int(limit), int(usage) - cached)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
