"""Takes the server's status, and explains a request."""

import os
import time
from collections import defaultdict
from itertools import islice

from msgspec.structs import asdict, replace

from kvtier import __version__
from kvtier.core.requests.engine import Engine
from kvtier.core.stats.stats import RECENT_REQUESTS, differing_fields
from kvtier.core.stats.tenants import MOST_NAMED
from kvtier.core.tiers.lower import LowerTier
from kvtier.errors import UserError
from kvtier.protocol.keys import tenant_name
from kvtier.protocol.status import (
    DiskQueueStatus,
    DiskStatus,
    EngineStatus,
    Explanation,
    QueueStatus,
    RamStatus,
    RemoteStatus,
    Status,
    TenantStatus,
    Tiers,
)
from kvtier.server.node import Node
from kvtier.settings import describe

_MOST_COMPARED = 16  # engines of each model that the others are compared with


class UnknownRequestError(UserError):
    pass


def explain(node: Node, request_id: str) -> Explanation:
    traces = node.cache.stats.explain(request_id[:512])
    if not traces:
        raise UnknownRequestError(
            f"No request {request_id[:100]!r} among the last {RECENT_REQUESTS} on this server. "
            "Give the id field of the response, or except on /v1/responses, the X-Request-Id."
        )
    return Explanation(request_id, traces)


def status(node: Node) -> Status:
    """A copy, which later steps of the loop do not change."""
    cache, stats = node.cache, node.cache.stats
    settings = replace(node.settings, disk_size=cache.storage.index.disk.capacity or None)
    return Status(
        version=__version__,
        pid=os.getpid(),
        uptime_seconds=round(time.monotonic() - node.started, 1),
        settings=describe(settings),
        tiers=_tiers(node),
        engines=_engines(node),
        accounts={
            name: replace(totals, tokens=dict(totals.tokens))
            for name, totals in stats.engines.items()
        },
        missed_tokens=dict(stats.missed),
        prefetches=dict(stats.prefetches),
        promotions=stats.promoted,
        failed_transfers=dict(stats.failed),
        tickets=cache.tickets.count,
        handoffs=len(cache.tickets.handoffs.leases),
        pins=cache.storage.holds.pins,
        sizing=stats.sizing.estimates(),
        loop=node.lag.status(),
        tenants=_tenants(node),
        latencies={
            name: {tier: durations.histogram() for tier, durations in by_tier.items()}
            for name, by_tier in stats.latencies.items()
        },
        hints=dict(stats.hints),
    )


def _tenants(node: Node) -> dict[str, TenantStatus]:
    index, totals = node.cache.storage.index, node.cache.stats.tenants
    tiers = {"ram": index.ram.shares}
    if node.disks:
        tiers["disk"] = index.disk.shares
    retained = node.cache.hints.retentions.accounts
    named = dict(totals.named)
    for tier in tiers.values():
        for tenant in islice(tier.usages, MOST_NAMED):  # some have had no request yet
            if len(named) < MOST_NAMED:
                named.setdefault(tenant, TenantStatus())
    rows = {
        tenant_name(tenant.id): TenantStatus(
            tokens=dict(counts.tokens),
            requests=counts.requests,
            used_bytes={name: tier.used(tenant) for name, tier in tiers.items()},
            retained_bytes=retained[tenant].size if tenant in retained else 0,
            share_bytes={
                name: int(min(tier.share, tier.quota(tenant))) for name, tier in tiers.items()
            },
        )
        for tenant, counts in named.items()
    }
    others = {
        name: tier.total - sum(row.used_bytes[name] for row in rows.values())
        for name, tier in tiers.items()
    }
    if totals.other.requests or any(others.values()):
        rest = node.cache.hints.retentions.size - sum(row.retained_bytes for row in rows.values())
        rows["other"] = TenantStatus(dict(totals.other.tokens), totals.other.requests, others, rest)
    return rows


def _tiers(node: Node) -> Tiers:
    storage = node.cache.storage
    ram, disks = storage.index.ram, storage.disks
    tiers = Tiers(RamStatus(ram.used, ram.capacity, ram.chunks, storage.ram.evictions))
    if node.disks:
        tiers.disk = DiskStatus(
            used_bytes=disks.used,
            capacity_bytes=storage.index.disk.capacity,
            chunks=storage.index.disk.chunks,
            evictions=disks.evictions,
            pending_writes=sum(disk.pending_writes for disk in disks.tiers),
            queues=[
                DiskQueueStatus(**asdict(_queue(node, tier)), direct=disk.direct)
                for tier, disk in zip(disks.tiers, node.disks, strict=True)
            ],
            recovering=disks.recovering,
        )
    if storage.remote:
        tiers.remote = RemoteStatus(storage.remote.pending_writes, [_queue(node, storage.remote)])
    return tiers


def _queue(node: Node, tier: LowerTier) -> QueueStatus:
    runner = node.runners[tier.number]
    return QueueStatus(
        name=runner.backend.name,
        up=tier.up,
        depth=len(tier.ops),
        read_bytes=tier.reads.total_bytes,
        written_bytes=tier.writes.total_bytes,
        read_bytes_per_second=round(tier.reads.speed or 0),
        errors=dict(tier.errors),
        shed=dict(tier.shed),
        last_error=runner.last_error,
    )


def _engines(node: Node) -> list[EngineStatus]:
    largest = node.cache.storage.ram.allocator.largest
    engines = [_engine(each, largest) for each in node.cache.engines.values() if each.hello]
    by_model: dict[str, list[EngineStatus]] = defaultdict(list)
    for engine in engines:
        if engine.ready:
            by_model[engine.model].append(engine)
    for peers in by_model.values():
        _compare(peers)
    return engines


def _compare(engines: list[EngineStatus]) -> None:
    """Each is compared with a bounded number of others, and with every namespace if they fit."""
    kinds: dict[frozenset[tuple[str, str]], list[EngineStatus]] = defaultdict(list)
    for engine in engines:
        kinds[frozenset(engine.namespace.items())].append(engine)
    compared = list(kinds.values())[:_MOST_COMPARED]
    named = max(1, _MOST_COMPARED // len(compared))
    for ours in kinds.values():
        differences: dict[str, list[str]] = {}
        for theirs in compared:
            if theirs is not ours:
                fields = differing_fields(ours[0].namespace, theirs[0].namespace)
                differences |= {other.name: fields for other in theirs[:named]}
        for engine in ours:
            engine.differs_from = differences


def _engine(engine: Engine, largest_slot: int) -> EngineStatus:
    hello, shape = engine.hello, engine.shape
    assert hello is not None
    chunk_bytes = shape.largest_chunk if shape else 0
    return EngineStatus(
        name=engine.name,
        model=hello.model,
        role=hello.role,
        ready=shape is not None,
        trouble=engine.trouble,
        shards=hello.shards,
        chunk_tokens=shape.geometry.chunk_tokens if shape else None,
        chunk_bytes=chunk_bytes,
        fits=chunk_bytes <= largest_slot,
        namespace=engine.namespace,
        differs_from={},
    )
