"""The status as Prometheus metrics. Their names and labels are public."""

from collections.abc import Iterator
from itertools import chain
from typing import Literal

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from kvtier.protocol.status import Histogram, Status, Tiers

Kind = Literal["counter", "gauge", "histogram"]
Sample = tuple[str, dict[str, str], float]

METRICS: dict[str, tuple[Kind, str]] = {
    "prompt_tokens": ("counter", "Prompt tokens by source. The sources sum to all prompt tokens."),
    "requests": ("counter", "Requests that began to compute."),
    "engine_stall_seconds": ("counter", "Time the engine computed nothing, waiting for KV."),
    "engine_ready": ("gauge", "1 while the engine's scheduler and all its workers are connected."),
    "engines": ("gauge", "Engines that are connected and ready."),
    "prefill_saved_seconds": ("counter", "Estimated time that computing the loaded tokens takes."),
    "lookup_seconds": (
        "histogram",
        "From a request's arrival to its answer, by its furthest tier.",
    ),
    "wait_seconds": ("histogram", "From a request's arrival until all of its hit was in RAM."),
    "load_seconds": ("histogram", "From the start of a load until all of it was on the device."),
    "tenant_prompt_tokens": ("counter", "A tenant's prompt tokens by source."),
    "tenant_requests": ("counter", "A tenant's requests that began to compute."),
    "tenant_used_bytes": ("gauge", "Bytes that the tier holds for a tenant."),
    "tenant_retained_bytes": ("gauge", "Bytes that a tenant's hints retain."),
    "hints": ("counter", "Hints: retained, cut_short by a budget, released, warmed or unknown."),
    "missed_tokens": ("counter", "Computed prompt tokens by the reason that they missed."),
    "prefetches": ("counter", "Chunks from disk or the remote: on_time, late or wasted."),
    "promotions": ("counter", "Chunks read from disk because their return was expected."),
    "failed_transfers": ("counter", "Loads and stores that the server ended early."),
    "tickets": ("gauge", "Requests that the server is tracking."),
    "handoffs": ("gauge", "Hand-offs that no decoder has taken yet."),
    "pins": ("gauge", "Pins on slots of the pool."),
    "tier_used_bytes": ("gauge", "Bytes that the tier holds."),
    "tier_capacity_bytes": ("gauge", "Bytes that the tier may hold."),
    "tier_chunks": ("gauge", "Chunks that the tier holds."),
    "tier_evictions": ("counter", "Chunks evicted to make room."),
    "tier_pending_writes": ("gauge", "Chunks on their way to the tier."),
    "tier_up": ("gauge", "0 while a disk or the remote is failing."),
    "tier_queue_depth": ("gauge", "Operations running on a disk or the remote."),
    "tier_read_bytes": ("counter", "Bytes read."),
    "tier_written_bytes": ("counter", "Bytes written."),
    "tier_read_bytes_per_second": ("gauge", "Recent read speed while reading."),
    "tier_errors": ("counter", "Failed operations: missing, corrupt, full, error or timeout."),
    "tier_shed": ("counter", "Lookups and writes that were given up before their turn came."),
    "disk_recovering": ("gauge", "1 while the files of an earlier server are being indexed."),
    "loop_lag_seconds": ("histogram", "Steps of the server's loop. What arrives in one waits."),
    "estimated_hit_rate": ("gauge", "Estimated hit rate if the tier were this many times as big."),
}


def render(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> list[Metric]:
        status = self._status
        instance = status.settings.get("instance_id")
        common = {"instance_id": instance} if instance else {}
        families = {
            name: Metric(f"kvtier_{name}", text, kind) for name, (kind, text) in METRICS.items()
        }
        samples = chain(_engines(status), _tenants(status), _requests(status), _tiers(status.tiers))
        for name, labels, value in samples:
            family = families[name]
            suffix = "_total" if family.type == "counter" else ""
            family.add_sample(family.name + suffix, common | labels, value)
        for name, labels, histogram in _histograms(status):
            for suffix, bound, value in _histogram(histogram):
                family = families[name]
                family.add_sample(family.name + suffix, common | labels | bound, value)
        return list(families.values())


def _engines(status: Status) -> Iterator[Sample]:
    ready = {engine.name for engine in status.engines if engine.ready}
    yield "engines", {}, len(ready)
    for engine, totals in status.accounts.items():
        for source, tokens in totals.tokens.items():
            yield "prompt_tokens", {"engine": engine, "source": source}, tokens
        yield "requests", {"engine": engine}, totals.requests
        yield "engine_stall_seconds", {"engine": engine}, totals.stall_seconds
        yield "prefill_saved_seconds", {"engine": engine}, totals.saved_seconds
        yield "engine_ready", {"engine": engine}, engine in ready


def _tenants(status: Status) -> Iterator[Sample]:
    for tenant, totals in status.tenants.items():
        for source, tokens in totals.tokens.items():
            yield "tenant_prompt_tokens", {"tenant": tenant, "source": source}, tokens
        for tier, size in totals.used_bytes.items():
            yield "tenant_used_bytes", {"tenant": tenant, "tier": tier}, size
        yield "tenant_requests", {"tenant": tenant}, totals.requests
        yield "tenant_retained_bytes", {"tenant": tenant}, totals.retained_bytes
    for outcome, count in status.hints.items():
        yield "hints", {"outcome": outcome}, count


def _requests(status: Status) -> Iterator[Sample]:
    yield "promotions", {}, status.promotions
    yield "tickets", {}, status.tickets
    yield "handoffs", {}, status.handoffs
    yield "pins", {}, status.pins
    for reason, tokens in status.missed_tokens.items():
        yield "missed_tokens", {"reason": reason}, tokens
    for outcome, chunks in status.prefetches.items():
        yield "prefetches", {"outcome": outcome}, chunks
    for kind, count in status.failed_transfers.items():
        yield "failed_transfers", {"kind": kind}, count
    for tier, estimates in status.sizing.items():
        for size, rate in estimates.items():
            yield "estimated_hit_rate", {"tier": tier, "size": size}, rate


def _tiers(tiers: Tiers) -> Iterator[Sample]:
    for name, local in tiers.local.items():
        yield "tier_used_bytes", {"tier": name}, local.used_bytes
        yield "tier_capacity_bytes", {"tier": name}, local.capacity_bytes
        yield "tier_chunks", {"tier": name}, local.chunks
        yield "tier_evictions", {"tier": name}, local.evictions
    for name, lower in tiers.lower.items():
        yield "tier_pending_writes", {"tier": name}, lower.pending_writes
        for queue in lower.queues:
            labels = {"tier": name, "name": queue.name}
            yield "tier_up", labels, queue.up
            yield "tier_queue_depth", labels, queue.depth
            yield "tier_read_bytes", labels, queue.read_bytes
            yield "tier_written_bytes", labels, queue.written_bytes
            yield "tier_read_bytes_per_second", labels, queue.read_bytes_per_second
            for kind, count in queue.errors.items():
                yield "tier_errors", labels | {"kind": kind}, count
            for kind, count in queue.shed.items():
                yield "tier_shed", labels | {"kind": kind}, count
    if tiers.disk:
        yield "disk_recovering", {}, tiers.disk.recovering


def _histograms(status: Status) -> Iterator[tuple[str, dict[str, str], Histogram]]:
    loop = status.loop
    yield "loop_lag_seconds", {}, Histogram(loop.steps, loop.busy_seconds, loop.buckets)
    for name, by_tier in status.latencies.items():
        for tier, histogram in by_tier.items():
            yield f"{name}_seconds", {"tier": tier}, histogram


def _histogram(histogram: Histogram) -> Iterator[Sample]:
    for bound, count in (histogram.buckets | {"+Inf": histogram.count}).items():
        yield "_bucket", {"le": bound}, count
    yield "_count", {}, histogram.count
    yield "_sum", {}, histogram.seconds
