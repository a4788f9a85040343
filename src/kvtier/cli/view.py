"""The status as tables for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvtier.protocol import REUSED, SOURCES
from kvtier.settings.sizes import format_size

Status = dict[str, Any]


def render(status: Status, earlier: Status | None = None) -> RenderableType:
    """With an `earlier` status, it also shows the rates since then."""
    settings = status["settings"]
    title = (
        f"kvtier {status['version']}, up {status['uptime_seconds']:,.0f} s, "
        f"socket {settings['socket']}, HTTP port {settings['http_port']}"
    )
    if earlier is not None and earlier["uptime_seconds"] >= status["uptime_seconds"]:
        earlier = None
    tables = [_tiers(status, earlier), _engines(status), _sources(status), _sizing(status)]
    prefetches = ", ".join(f"{n:,} {k.replace('_', ' ')}" for k, n in status["prefetches"].items())
    activity = f"Chunks prefetched: {prefetches}. Tickets: {status['tickets']}."
    warnings = [_text(warning, "yellow") for warning in _warnings(status)]
    shown = [table for table in tables if table.row_count]
    return Group(_text(title, "bold"), *shown, _text(activity), *warnings)


def _tiers(status: Status, earlier: Status | None) -> Table:
    table = _table("tier", "used", "of", "chunks", "to write", "queue", "read", "written")
    for name, tier in status["tiers"].items():
        queues, moved = tier.get("queues", []), []
        for field in ("read_bytes", "written_bytes"):
            total = sum(queue[field] for queue in queues)
            if earlier is not None and queues and name in earlier["tiers"]:
                total -= sum(queue[field] for queue in earlier["tiers"][name]["queues"])
                seconds = status["uptime_seconds"] - earlier["uptime_seconds"]
                moved.append(f"{format_size(total / seconds)}/s")
            else:
                moved.append(format_size(total) if queues else "")
        sizes = [
            format_size(tier[f]) if f in tier else "" for f in ("used_bytes", "capacity_bytes")
        ]
        counts = [f"{tier[f]:,}" if f in tier else "" for f in ("chunks", "pending_writes")]
        depth = str(sum(queue["depth"] for queue in queues)) if queues else ""
        table.add_row(name, *sizes, *counts, depth, *moved)
    return table


def _engines(status: Status) -> Table:
    table = _table("engine", "model", "role", "state", "requests", "stalled")
    engines = {engine["name"]: engine for engine in status["engines"]}
    for name, account in status["accounts"].items():
        engine = engines.get(name, {})
        described = (name, engine.get("model", ""), engine.get("role", ""), _state(engine))
        stalled = f"{account['stall_seconds']:.1f} s"
        table.add_row(*map(_text, described), f"{account['requests']:,}", stalled)
    return table


def _state(engine: Status) -> str:
    if not engine:
        return "gone"
    if engine.get("trouble"):
        return "not cached"
    return "ready" if engine["ready"] else "no workers"


def _sources(status: Status) -> Table:
    table = _table("prompt tokens", *SOURCES, "reuse")
    for name, account in status["accounts"].items():
        tokens = account["tokens"]
        reused, total = sum(tokens[source] for source in REUSED), sum(tokens.values())
        reuse = f"{reused / total:.1%}" if total else ""
        table.add_row(_text(name), *(f"{tokens[source]:,}" for source in SOURCES), reuse)
    return table


def _sizing(status: Status) -> Table:
    table = _table("hit rate with", "half", "this size", "twice", "four times")
    for tier, estimates in status["sizing"].items():
        table.add_row(tier, *(f"{rate:.0%}" for rate in estimates.values()))
    return table


def _warnings(status: Status) -> Iterator[str]:
    for tier in status["tiers"].values():
        for queue in tier.get("queues", ()):
            if not queue["up"]:
                yield f"{queue['name']} is failing: {queue['last_error'] or 'it does not answer'}"
    for engine in status["engines"]:
        if engine.get("trouble"):
            yield f"{engine['name']} serves without the cache. In {engine['trouble']}."
        if not engine["fits"]:
            size = format_size(engine["chunk_bytes"])
            yield f"{engine['name']}: a chunk of {size} does not fit the pool. Raise --ram."
        for other, fields in engine["differs_from"].items():
            yield f"{engine['name']} cannot share KV with {other}: {', '.join(fields)} differ."


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, padding=(0, 1), pad_edge=False, title=" ", header_style="bold cyan")
    table.add_column(first, overflow="fold")
    for name in others:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    """Names come from users: they are neither markup nor terminal controls."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style=style)
