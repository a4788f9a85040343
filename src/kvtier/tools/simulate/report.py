"""Results as a table with bars, and as an image."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.console import JustifyMethod
from rich.table import Table

from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.simulate.compare import Result

_BAR_WIDTH = 18
_BASELINES = {"lru": "vs LRU", "vllm": "vs vLLM"}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def table(results: Sequence[Result], token_bytes: int | None, width: int) -> Table:
    """The bars get what the figures leave of `width` columns."""
    rates = {(row.policy, row.capacity_tokens): row.hit_rate for row in results}
    rows = [_cells(row, rates, token_bytes) for row in results]
    shown = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False, caption=_caption(results))
    shown.caption_justify = "left"
    for heading in rows[0]:
        justify: JustifyMethod = "left" if heading == "policy" else "right"
        shown.add_column(heading, justify=justify, overflow="fold")
        width -= 1 + max(len(heading), *(len(cells[heading]) for cells in rows))
    shown.add_column("")
    scale = min(_BAR_WIDTH, width) / (max(rates.values()) or 1)
    for row, cells in zip(results, rows, strict=True):
        ends_a_size = row.policy == results[-1].policy != results[0].policy
        shown.add_row(*cells.values(), "#" * round(scale * row.hit_rate), end_section=ends_a_size)
    return shown


def _cells(
    row: Result, rates: Mapping[tuple[str, int], float], token_bytes: int | None
) -> dict[str, str]:
    cells = {"tokens": f"{row.capacity_tokens:,}"}
    if token_bytes:
        cells["RAM"] = format_size(row.capacity_tokens * token_bytes)
        if row.disk_tokens:
            cells["disk"] = format_size(row.disk_tokens * token_bytes)
    cells |= {"policy": row.policy, "hit rate": f"{row.hit_rate:.1%}"}
    if row.ram_hit_rate is not None:
        cells["in RAM"] = f"{row.ram_hit_rate:.1%}"
        cells["on disk"] = f"{row.hit_rate - row.ram_hit_rate:.1%}"
    for policy, heading in _BASELINES.items():
        if (baseline := rates.get((policy, row.capacity_tokens))) is not None:
            cells[heading] = f"{row.hit_rate / baseline:.2f}x" if baseline else "-"
    return cells


def _caption(results: Sequence[Result]) -> str:
    return "\n".join(
        f"vLLM's best at {row.capacity_tokens:,}: {row.eviction_policy}, "
        f"store threshold {row.store_threshold}"
        for row in results
        if row.eviction_policy
    )


def check_can_plot(path: Path) -> None:
    """Fail before the replay, not after it."""
    if find_spec("matplotlib") is None:
        raise UserError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UserError(f"cannot plot to {path}: end its name with {', '.join(_PLOT_SUFFIXES)}")
    if not os.path.isdir(path.parent):
        raise UserError(f"cannot plot to {path}: create the folder {path.parent} first")


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for policy in dict.fromkeys(row.policy for row in results):
        rows = [row for row in results if row.policy == policy]
        rows.sort(key=lambda row: row.capacity_tokens)
        sizes = [row.capacity_tokens for row in rows]
        (line,) = axes.plot(sizes, [100 * row.hit_rate for row in rows], "o-", label=policy)
        if in_ram := [100 * row.ram_hit_rate for row in rows if row.ram_hit_rate is not None]:
            axes.plot(sizes, in_ram, "o--", color=line.get_color(), label=f"{policy}, in RAM")
    axes.set(xscale="log", xlabel="RAM capacity, tokens", ylabel="hit rate, %", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Give another path") from None
