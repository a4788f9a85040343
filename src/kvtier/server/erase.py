"""Erases one tenant from every tier, and waits until that is done. Traffic goes on meanwhile."""

import asyncio
import logging
from functools import partial

from kvtier.core.index.tenants import Tenant
from kvtier.core.tiers.disk import DiskState, DiskTier
from kvtier.core.tiers.lower import LowerTier, pins_of
from kvtier.errors import UserError
from kvtier.server.clear import drain, finish_sweep, purge_left
from kvtier.server.node import Node
from kvtier.server.remote import call_remote

log = logging.getLogger(__name__)


class _UnfinishedError(Exception):
    """Why a tier may still have some of the tenant's chunks."""


async def erase(node: Node, tenant_id: bytes) -> dict[str, object]:
    cache = node.cache
    tenant = cache.storage.index.tenants.get(tenant_id)
    async with node.erasing:
        freed = _usage(node, tenant)
        node.set_time()
        cache.begin_erasure(tenant)
        await finish_sweep(node)
    try:
        # Each tier is erased, whichever of the others fails.
        erasures = _wait_for_disks(node, tenant), _erase_remote(node, tenant)
        on_disk, in_remote = await asyncio.gather(*erasures, return_exceptions=True)
        await _scrub_ram(node)  # last, as their reads and writes had slots
    finally:
        node.set_time()
        cache.end_erasure(tenant)
    if problems := [str(each) for each in (on_disk, in_remote) if isinstance(each, BaseException)]:
        raise UserError(
            f"The tenant is not wholly erased: {'; '.join(problems)}. "
            "See `kvtier status` for errors, and clear it again."
        )
    log.info("Erased the tenant %s", tenant_id.hex())
    tiers = {"ram": True, "disk": node.disks, "remote": node.remote}
    return {
        "cleared": [name for name, tier in tiers.items() if tier],
        "tenant": tenant_id.hex(),
        "freed_bytes": freed,
        "remote_chunks": in_remote,
    }


def _usage(node: Node, tenant: Tenant) -> dict[str, int]:
    index = node.cache.storage.index
    return {"ram": index.ram.shares.used(tenant), "disk": index.disk.shares.used(tenant)}


async def _scrub_ram(node: Node) -> None:
    allocator = node.cache.storage.ram.allocator
    allocator.must_scrub = True  # for what was evicted or cleared before, too
    node.step_soon()
    while allocator.must_scrub:
        await asyncio.sleep(0.005)


async def _wait_for_disks(node: Node, tenant: Tenant) -> None:
    """A disk that is still being listed, or that is away, may have files that nobody knows of."""
    tiers = node.cache.storage.disks.tiers
    while node.cache.storage.disks.recovering and not any(tier.overdue for tier in tiers):
        await asyncio.sleep(0.02)

    def work_left() -> float:
        if all(is_clean(tier, tenant) for tier in tiers):
            return 0
        undeleted = sum(
            tier.deletions.by_tenant[tenant.id] + len(tier.deletions.voided) for tier in tiers
        )
        return undeleted + purge_left(node)

    await drain(work_left)
    if work_left() or not node.has_all_disks:
        raise _UnfinishedError("a disk is away, or some of its files could not be deleted yet")
    try:
        for disk in node.disks:
            await asyncio.to_thread(disk.sync)
    except OSError as error:
        raise _UnfinishedError(f"a disk could not be synced ({error.strerror})") from None


def is_clean(tier: DiskTier, tenant: Tenant) -> bool:
    if tier.state is not DiskState.READY or tier.is_purging:
        return False
    return not (
        tier.deletions.by_tenant[tenant.id] or tier.deletions.voided or ops_of(tenant, tier)
    )


async def _erase_remote(node: Node, tenant: Tenant) -> int:
    tier = node.cache.storage.remote
    if node.remote is None or tier is None:
        return 0
    await drain(lambda: ops_of(tenant, tier))
    if ops_of(tenant, tier):
        raise _UnfinishedError("some writes to the remote store have not ended, and may yet land")
    try:
        return await call_remote(node, partial(node.remote.erase, tenant.id))
    except Exception as error:
        raise _UnfinishedError(f"the remote store failed ({node.remote.describe(error)})") from None


def ops_of(tenant: Tenant, tier: LowerTier) -> int:
    pins = [pin for op in tier.ops for pin in pins_of(op)]
    return len([pin for pin in pins if pin.entries[0].tenant is tenant])
