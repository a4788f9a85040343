"""Results as a table with bars, and as an image."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.table import Table

from kvtier.errors import UserError
from kvtier.settings.sizes import format_size
from kvtier.tools.simulate.compare import Result

_BAR_WIDTH = 18
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def table(results: Sequence[Result], token_bytes: int | None) -> Table:
    lru_rates = {row.capacity_tokens: row.hit_rate for row in results if row.policy == "lru"}
    best = max(row.hit_rate for row in results) or 1
    rows = []
    for row in results:
        cells = {"tokens": f"{row.capacity_tokens:,}"}
        if token_bytes:
            cells["RAM"] = format_size(row.capacity_tokens * token_bytes)
        cells |= {"policy": row.policy, "hit rate": f"{row.hit_rate:.1%}"}
        if row.ram_hit_rate is not None:
            cells["in RAM"] = f"{row.ram_hit_rate:.1%}"
        if lru_rates:
            lru_rate = lru_rates[row.capacity_tokens]
            cells["vs LRU"] = f"{row.hit_rate / lru_rate:.2f}x" if lru_rate else "-"
        rows.append(cells)
    shown = Table(box=box.SIMPLE_HEAD, collapse_padding=True, show_edge=False)
    for heading in rows[0]:
        shown.add_column(heading, justify="left" if heading == "policy" else "right", no_wrap=True)
    shown.add_column("")
    for row, cells in zip(results, rows, strict=True):
        bar = "#" * round(_BAR_WIDTH * row.hit_rate / best)
        ends_a_size = row.policy == results[-1].policy != results[0].policy
        shown.add_row(*cells.values(), bar, end_section=ends_a_size)
    return shown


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
