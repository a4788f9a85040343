"""Empties tiers, and waits until that is done. Traffic goes on meanwhile."""

import asyncio
import math
import time
from collections.abc import Callable

from kvtier.core.tiers.disk import DiskState, DiskTier
from kvtier.core.tiers.ops import Write
from kvtier.errors import UserError
from kvtier.protocol import TIERS
from kvtier.server.node import Node
from kvtier.server.remote import call_remote

_CHOICES = {"": ("ram", "disk"), "all": TIERS} | {tier: (tier,) for tier in TIERS}
_STUCK_SECONDS = 10.0


async def clear(node: Node, choice: str) -> dict[str, list[str]]:
    if choice not in _CHOICES:
        raise UserError(f"There is no tier {choice[:40]!r}: choose ram, disk, remote or all")
    if choice == "remote" and node.remote is None:
        raise UserError("This server has no remote tier: it was started without --remote")
    tiers, failures = _CHOICES[choice], _failed_clears(node)
    if choice == "ram":
        await flush(node)
    await _forget(node, tiers)
    if "remote" in tiers and node.remote is not None:
        try:
            await call_remote(node, node.remote.wipe)
        except Exception as error:
            problem = node.remote.describe(error)
            raise UserError(f"The remote was not cleared ({problem}). Try again.") from None
        await _forget(node, tiers)  # lookups may have fetched entries during the wipe
    if "disk" in tiers:
        await _wait_for_disks(node, failures)
    return {"cleared": list(tiers)}


async def flush(node: Node) -> None:
    """Wait a while for the lower tiers to get what is on its way to them."""
    storage = node.cache.storage

    def writes_left() -> int:
        left = sum(disk.pending_writes for disk in storage.disks.tiers)
        remote = storage.remote
        if remote and remote.readable and not remote.write_health.is_open:
            left += remote.pending_writes
        return left

    await drain(writes_left)


async def drain(work_left: Callable[[], float]) -> None:
    """Waits for as long as the work keeps shrinking: a large tier takes minutes to delete."""
    least = deadline = math.inf
    while (left := work_left()) and time.monotonic() < deadline:
        if left < least:
            least, deadline = left, time.monotonic() + _STUCK_SECONDS
        await asyncio.sleep(0.005)


def purge_left(node: Node) -> float:
    """For `drain`. Nobody knows how many files a purge has left, so this only shrinks with each."""
    return 1 / (1 + sum(disk.purged for disk in node.disks))


async def finish_sweep(node: Node) -> None:
    """Wait for the sweep of the index that has just begun."""
    sweeps = node.cache.storage.index.sweeps
    sweep = sweeps[-1]
    node.step_soon()
    while sweep in sweeps:
        await asyncio.sleep(0.005)


async def _forget(node: Node, tiers: tuple[str, ...]) -> None:
    storage = node.cache.storage
    node.set_time()
    node.cache.clear(tiers, node.clock.now())
    await finish_sweep(node)

    def voided_writes() -> int:
        ops = [op for tier in storage.lower for op in tier.ops]
        return len([op for op in ops if op.void and isinstance(op, Write)])

    if tiers != ("ram",):
        await drain(voided_writes)
        if voided_writes():
            raise UserError(
                "Some earlier writes have not ended, and may yet land in the cleared tier. "
                "See `kvtier status` for the tier that hangs, and clear again."
            )


async def _wait_for_disks(node: Node, failures: int) -> None:
    """Until they are empty, or a clear fails. So many `failures` are from before this one."""
    disks = node.cache.storage.disks.tiers

    def work_left() -> float:
        if _failed_clears(node) > failures or not any(map(_is_clearing, disks)):
            return 0
        return purge_left(node)

    await drain(work_left)
    if any(map(_is_clearing, disks)):
        raise UserError(
            "Some files could not be deleted yet, and a restart might serve them again. "
            "The server keeps trying: see `kvtier status` for errors, and clear again."
        )


def _failed_clears(node: Node) -> int:
    return sum(disk.failed_clears for disk in node.cache.storage.disks.tiers)


def _is_clearing(disk: DiskTier) -> bool:
    return disk.state is DiskState.WIPING or disk.is_purging or bool(disk.deletions.voided)
