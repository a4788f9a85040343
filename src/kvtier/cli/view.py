"""The status as tables for a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvtier.printable import printable
from kvtier.protocol import REUSED, SOURCES
from kvtier.protocol.status import EngineStatus, Status, TenantStatus, Tiers
from kvtier.settings.quotas import parse_quotas
from kvtier.settings.sizes import format_size

_MOST_TENANTS = 10


def render(status: Status, earlier: Status | None = None) -> RenderableType:
    """With an `earlier` status, it also shows the rates since then."""
    title = (
        f"kvtier {status.version}, up {status.uptime_seconds:,.0f} s, "
        f"socket {status.settings['socket']}, HTTP port {status.settings['http_port']}"
    )
    if earlier is not None and earlier.uptime_seconds >= status.uptime_seconds:
        earlier = None
    tables = [_tiers(status, earlier), _engines(status), _sources(status)]
    tables += [_tenants(status), _sizing(status)]
    prefetches = ", ".join(f"{n:,} {k.replace('_', ' ')}" for k, n in status.prefetches.items())
    activity = f"Chunks prefetched: {prefetches}. Tickets: {status.tickets}."
    warnings = [_text(warning, "yellow") for warning in _warnings(status)]
    shown = [table for table in tables if table.row_count]
    return Group(_text(title, "bold"), *shown, _text(activity), *warnings)


def _tiers(status: Status, earlier: Status | None) -> Table:
    table = _table("tier", "used", "of", "chunks", "to write", "queue", "read", "written")
    local, lower = status.tiers.local, status.tiers.lower
    for name in dict.fromkeys([*local, *lower]):
        cells = ["", "", ""]
        if name in local:
            tier = local[name]
            cells = [format_size(tier.used_bytes), format_size(tier.capacity_bytes)]
            cells.append(f"{tier.chunks:,}")
        if name in lower:
            depth = sum(queue.depth for queue in lower[name].queues)
            cells += [f"{lower[name].pending_writes:,}", str(depth), *_moved(name, status, earlier)]
        table.add_row(name, *cells)
    return table


def _moved(name: str, status: Status, earlier: Status | None) -> list[str]:
    """What the tier has read and written."""
    totals = _totals(status.tiers, name)
    if earlier is None or name not in earlier.tiers.lower:
        return [format_size(total) for total in totals]
    seconds = status.uptime_seconds - earlier.uptime_seconds
    pairs = zip(totals, _totals(earlier.tiers, name), strict=True)
    return [f"{format_size((total - before) / seconds)}/s" for total, before in pairs]


def _totals(tiers: Tiers, name: str) -> tuple[int, int]:
    queues = tiers.lower[name].queues
    return sum(queue.read_bytes for queue in queues), sum(queue.written_bytes for queue in queues)


def _engines(status: Status) -> Table:
    table = _table("engine", "model", "role", "state", "requests", "stalled", "saved")
    engines = {engine.name: engine for engine in status.engines}
    for name, totals in status.accounts.items():
        described = (name, "", "", "gone")
        if name in engines:
            described = (name, engines[name].model, engines[name].role, _state(engines[name]))
        times = [f"{seconds:,.1f} s" for seconds in (totals.stall_seconds, totals.saved_seconds)]
        table.add_row(*map(_text, described), f"{totals.requests:,}", *times)
    return table


def _state(engine: EngineStatus) -> str:
    if engine.trouble:
        return "not cached"
    return "ready" if engine.ready else "no workers"


def _sources(status: Status) -> Table:
    table = _table("prompt tokens", *SOURCES, "reuse")
    for name, totals in status.accounts.items():
        counts = [f"{totals.tokens[source]:,}" for source in SOURCES]
        table.add_row(_text(name), *counts, _reuse(totals.tokens))
    return table


def _tenants(status: Status) -> Table:
    tiers = list(status.tiers.local)
    table = _table(
        "tenant", *(f"{tier} / share" for tier in tiers), "retained", "requests", "reuse"
    )
    if status.tenants.keys() <= {"unsalted"}:
        return table
    largest = sorted(status.tenants.items(), key=lambda row: -sum(row[1].used_bytes.values()))
    for name, tenant in largest[:_MOST_TENANTS]:
        cells = [_of_share(tenant, tier) for tier in tiers] + [format_size(tenant.retained_bytes)]
        table.add_row(_text(name), *cells, f"{tenant.requests:,}", _reuse(tenant.tokens))
    if len(largest) > _MOST_TENANTS:
        table.add_row(f"{len(largest) - _MOST_TENANTS} more in --json")
    return table


def _of_share(tenant: TenantStatus, tier: str) -> str:
    used, share = format_size(tenant.used_bytes[tier]), tenant.share_bytes.get(tier)
    return f"{used} / {format_size(share)}" if share else used


def _reuse(tokens: dict[str, int]) -> str:
    reused, total = sum(tokens[source] for source in REUSED), sum(tokens.values())
    return f"{reused / total:.1%}" if total else ""


def _sizing(status: Status) -> Table:
    table = _table("hit rate with", "half", "this size", "twice", "four times")
    for tier, estimates in status.sizing.items():
        table.add_row(tier, *(f"{rate:.0%}" for rate in estimates.values()))
    return table


def _warnings(status: Status) -> Iterator[str]:
    if not status.engines:
        yield f"No engine is connected. Give yours the socket {status.settings['socket']}."
    if status.tiers.disk and status.tiers.disk.recovering:
        yield "The disk is being recovered. Requests hit what has been found, and writes wait."
    for queue in status.tiers.queues:
        if not queue.up:
            yield f"{queue.name} is failing: {queue.last_error or 'it does not answer'}"
    chunk_bytes = min((engine.chunk_bytes for engine in status.engines), default=0)
    for name in ("ram_quota", "disk_quota"):
        if any(size < chunk_bytes for size in parse_quotas(status.settings.get(name, ())).values()):
            yield f"A {name} is less than a chunk of {format_size(chunk_bytes)}, and holds nothing."
    for engine in status.engines:
        if engine.trouble:
            yield f"{engine.name} serves without the cache. In {engine.trouble}."
        if not engine.fits:
            size = format_size(engine.chunk_bytes)
            yield f"{engine.name}: a chunk of {size} does not fit the pool. Raise --ram."
        for other, fields in engine.differs_from.items():
            yield f"{engine.name} cannot share KV with {other}: {', '.join(fields)} differ."


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, padding=(0, 1), pad_edge=False, title=" ", header_style="bold cyan")
    table.add_column(first, overflow="fold")
    for name in others:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    """Names come from users: they are neither markup nor terminal controls."""
    return Text(printable(text, keep=""), style=style)
