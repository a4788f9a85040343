"""The status as Prometheus metrics. Their names and labels are public."""

from collections.abc import Iterator
from typing import Any, Literal

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

Kind = Literal["counter", "gauge"]

METRICS: dict[str, tuple[Kind, str]] = {
    "prompt_tokens": ("counter", "Prompt tokens by source. The sources sum to all prompt tokens."),
    "requests": ("counter", "Requests that began to compute."),
    "engine_stall_seconds": ("counter", "Time the engine computed nothing, waiting for KV."),
    "engine_ready": ("gauge", "1 while the engine's scheduler and all its workers are connected."),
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
    "estimated_hit_rate": ("gauge", "Estimated hit rate if the tier were this many times as big."),
}


def render(status: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> list[Metric]:
        instance = self._status["settings"].get("instance_id")
        common = {"instance_id": instance} if instance else {}
        families = {
            name: Metric(f"kvtier_{name}", text, kind) for name, (kind, text) in METRICS.items()
        }
        for name, labels, value in _samples(self._status):
            family = families[name]
            suffix = "_total" if family.type == "counter" else ""
            family.add_sample(family.name + suffix, common | labels, value)
        return list(families.values())


def _samples(status: dict[str, Any]) -> Iterator[tuple[str, dict[str, str], float]]:
    ready = {engine["name"] for engine in status["engines"] if engine["ready"]}
    for engine, account in status["accounts"].items():
        for source, tokens in account["tokens"].items():
            yield "prompt_tokens", {"engine": engine, "source": source}, tokens
        yield "requests", {"engine": engine}, account["requests"]
        yield "engine_stall_seconds", {"engine": engine}, account["stall_seconds"]
        yield "engine_ready", {"engine": engine}, engine in ready
    for name in ("promotions", "tickets", "handoffs", "pins"):
        yield name, {}, status[name]
    labelled = {"missed_tokens": "reason", "prefetches": "outcome", "failed_transfers": "kind"}
    for name, label in labelled.items():
        for value, count in status[name].items():
            yield name, {label: value}, count
    for tier, figures in status["tiers"].items():
        for field in figures.keys() - {"queues"}:
            yield f"tier_{field}", {"tier": tier}, figures[field]
        for queue in figures.get("queues", ()):
            labels = {"tier": tier, "name": queue["name"]}
            yield "tier_queue_depth", labels, queue["depth"]
            for field in ("up", "read_bytes", "written_bytes", "read_bytes_per_second"):
                yield f"tier_{field}", labels, queue[field]
            for kind, count in queue["errors"].items():
                yield "tier_errors", labels | {"kind": kind}, count
    for tier, estimates in status["sizing"].items():
        for size, rate in estimates.items():
            yield "estimated_hit_rate", {"tier": tier, "size": size}, rate
