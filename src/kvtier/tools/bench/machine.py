"""What a benchmark ran on, for its results."""

import os
import platform
from importlib.metadata import distributions
from pathlib import Path

from kvtier import __version__
from kvtier.tools.bench import lmcache

_PACKAGES = ("vllm", "sglang", "torch", "nixl", "vllm-router")


def versions(lmcache_path: Path | None) -> dict[str, str]:
    found = {"kvtier": __version__, "python": platform.python_version()}
    found |= {name: each.version for name in _PACKAGES for each in distributions(name=name)}
    peer = lmcache.version(lmcache_path)
    return found | ({"lmcache": peer} if peer else {})


def describe() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpu": next(models, platform.machine()),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory / 2**30:.0f} GiB",
    }
