"""The server's state as plain data: what `status`, `explain` and the metrics are made from."""

import os
import time
from typing import Any

import msgspec

from kvtier import __version__, protocol
from kvtier.backends.base import Runner
from kvtier.core.engine import Engine
from kvtier.core.io import Queue
from kvtier.core.ledger import RECENT_REQUESTS, differing_fields
from kvtier.errors import UserError
from kvtier.server.node import Node
from kvtier.settings import describe


class UnknownRequestError(UserError):
    pass


async def run_command(node: Node, command: protocol.Command) -> dict[str, Any]:
    if command.name == "clear":
        return await node.clear(command.argument)
    return status(node) if command.name == "status" else explain(node, command.argument)


def explain(node: Node, request_id: str) -> dict[str, Any]:
    stories = node.cache.ledger.explain(request_id[:512])
    if not stories:
        raise UnknownRequestError(
            f"No request {request_id[:100]!r} among the last {RECENT_REQUESTS} on this server. "
            "Give the id field of the response."
        )
    return {"id": request_id, "engines": msgspec.to_builtins(stories)}


def status(node: Node) -> dict[str, Any]:
    cache, ledger = node.cache, node.cache.ledger
    return {
        "version": __version__,
        "pid": os.getpid(),
        "uptime_seconds": round(time.monotonic() - node.started, 1),
        "settings": describe(node.settings),
        "tiers": _tiers(node),
        "engines": [_engine(node, engine) for engine in cache.engines.values() if engine.hello],
        "accounts": msgspec.to_builtins(dict(ledger.accounts)),
        "missed_tokens": dict(ledger.missed),
        "prefetches": dict(ledger.prefetches),
        "promotions": ledger.promoted,
        "failed_transfers": dict(ledger.failed),
        "tickets": sum(map(len, cache.tickets.open.values())),
        "handoffs": len(cache.tickets.handoffs.leases),
        "pins": cache.storage.ram.pins,
        "sizing": cache.tickets.sizing.estimates(),
    }


def _tiers(node: Node) -> dict[str, Any]:
    storage, evictions, now = node.cache.storage, node.cache.ledger.evictions, time.monotonic()
    index = storage.index
    tiers: dict[str, Any] = {
        "ram": {
            "used_bytes": index.ram.used,
            "capacity_bytes": index.ram.capacity,
            "chunks": index.ram.count,
            "evictions": evictions["ram"],
        }
    }
    if node.disks:
        queues = [
            _queue(queue, runner, storage.readable(queue.number, now) and not queue.failures)
            | {"direct": disk.direct}
            for queue, runner, disk in zip(storage.queues, node.runners, node.disks, strict=False)
        ]
        tiers["disk"] = {
            "used_bytes": storage.disks.used,
            "capacity_bytes": index.disk.capacity,
            "chunks": index.disk.count,
            "evictions": evictions["disk"],
            "pending_writes": storage.disks.pending,
            "queues": queues,
        }
    if remote := storage.remote:
        queues = [_queue(remote.queue, node.runners[-1], remote.up)]
        tiers["remote"] = {"pending_writes": remote.pending, "queues": queues}
    return tiers


def _queue(queue: Queue, runner: Runner, up: bool) -> dict[str, Any]:
    return {
        "name": runner.backend.name,
        "up": up,
        "depth": len(queue.running) + len(queue.overdue),
        "read_bytes": queue.reads.total_bytes,
        "written_bytes": queue.writes.total_bytes,
        "read_bytes_per_second": round(queue.reads.speed or 0),
        "errors": queue.errors,
        "last_error": runner.last_error,
    }


def _engine(node: Node, engine: Engine) -> dict[str, Any]:
    hello, shape = engine.hello, engine.shape
    assert hello is not None
    others = [(o.hello, o) for o in node.cache.engines.values() if o.hello and o.shape]
    differences = {
        other_hello.name: differing_fields(engine.namespace, other.namespace)
        for other_hello, other in others
        if shape and other_hello.model == hello.model
    }
    chunk_bytes = max((strand.size for strand in shape.strands), default=0) if shape else 0
    return {
        "name": hello.name,
        "model": hello.model,
        "role": hello.role,
        "ready": shape is not None,
        "trouble": engine.trouble,
        "shards": hello.shards,
        "chunk_tokens": shape.geometry.chunk_tokens if shape else None,
        "chunk_bytes": chunk_bytes,
        "fits": chunk_bytes <= node.cache.storage.ram.allocator.largest,
        "namespace": engine.namespace,
        "differs_from": {name: fields for name, fields in differences.items() if fields},
    }
