"""Which NUMA nodes hold the pool.

Left to the kernel, a page lands beside whichever thread touches it first, so one socket's memory
may have to feed every GPU. Nodes without CPUs are left out: on GH200 and GB200 they are the GPUs.
"""

import ctypes
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

PROC, NODES = Path("/proc"), Path("/sys/devices/system/node")

_SYS_MBIND = {"x86_64": 237, "aarch64": 235}  # libc has no function for it
_MPOL_INTERLEAVE = 3
_WORD_BITS = 64
# After a mapping's address, such as `default`, `bind=static:0` or `prefer (many):0-1`.
_POLICY = r"\w+ ((?:weighted |prefer )?\S+)"
_libc = ctypes.CDLL(None, use_errno=True)


class Placement(NamedTuple):
    """Each set has only nodes with memory. All are empty if the kernel has no NUMA."""

    machine: set[int]
    allowed: set[int]  # by the cpuset
    pool: set[int]
    inherited: str  # a policy that the operator has set, as with numactl


def find(proc: Path = PROC, nodes: Path = NODES) -> Placement:
    machine = _parse(_search(nodes / "has_memory", r"(\S+)"))
    cpuset = _parse(_search(proc / "self/status", r"Mems_allowed_list:\s*(\S+)"))
    allowed = (machine & cpuset) or machine
    with_cpus = _parse(_search(nodes / "has_cpu", r"(\S+)"))
    pool = (allowed & with_cpus) or allowed
    # Unlike get_mempolicy, this file is open to a container.
    policy = _search(proc / "self/numa_maps", _POLICY)
    named = allowed & _parse(policy.partition(":")[2])
    # Only `bind` keeps the pool from spilling to other nodes.
    pool = named if policy.startswith("bind") else pool | named
    return Placement(machine, allowed, pool, "" if policy == "default" else policy)


def place(address: int, size: int, placement: Placement) -> tuple[str, str] | None:
    """Call it before the first touch. If a refusal matters, it returns the problem and the fix."""
    if placement.inherited or not placement.pool:
        return None
    try:
        interleave(address, size, placement.pool)
    except OSError as error:
        if len(placement.allowed) > 1:
            return (
                f"the pool cannot be interleaved over {describe(placement.pool)} "
                f"(mbind: {error.strerror}), so copies may be slower",
                "Give a container the SYS_NICE capability (docker run --cap-add SYS_NICE). "
                f"Elsewhere, start the server under numactl --interleave={_join(placement.pool)}.",
            )
    return None


def interleave(address: int, size: int, nodes: set[int]) -> None:
    """On shared memory the policy stays with the memory, whichever process touches it."""
    number = _SYS_MBIND.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "kvtier does not know this architecture")
    bits = max(nodes) + 1
    mask = (ctypes.c_uint64 * (max(nodes) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    # The kernel reads one bit fewer than it is told to.
    arguments = number, address, size, _MPOL_INTERLEAVE, ctypes.addressof(mask), bits + 1, 0
    if _libc.syscall(*map(ctypes.c_ulong, arguments)):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def describe(nodes: set[int]) -> str:
    return f"NUMA {'nodes' if len(nodes) > 1 else 'node'} {_join(nodes)}"


def _join(nodes: set[int]) -> str:
    return ",".join(map(str, sorted(nodes)))


def _parse(text: str) -> set[int]:
    """The nodes of a list such as `0-1,4`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {node for first, last in spans for node in range(int(first), int(last or first) + 1)}


def _search(path: Path, pattern: str) -> str:
    """It stops at the first match: to write all of numa_maps, the kernel walks every page."""
    try:
        with path.open(errors="replace") as lines:
            return next((found[1] for line in lines if (found := re.match(pattern, line))), "")
    except OSError:
        return ""
