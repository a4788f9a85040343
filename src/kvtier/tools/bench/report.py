"""One HTML file that needs no network, and each plot of time to first token as an SVG file."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path

from kvtier.tools.bench import gain
from kvtier.tools.bench.results import Results, Run

_STYLE = """
body { font: 15px/1.5 sans-serif; color: #1f2937; max-width: 900px; margin: 2em auto; }
table { border-collapse: collapse; margin: 1em 0; font-size: 14px; }
th, td { padding: .25em .7em; border-bottom: 1px solid #e5e7eb; text-align: left; }
pre { background: #fef2f2; padding: .7em; white-space: pre-wrap; overflow-wrap: anywhere; }
.note { color: #6b7280; margin: .3em 0; white-space: pre-wrap; overflow-wrap: anywhere; }
svg { margin-top: 1em; max-width: 100%; height: auto; }
"""
_PACED = (
    "<p>Paced: a real engine moved real KV bytes, but a timer stood in for the model's arithmetic. "
    "These are not GPU results.</p>"
)
NO_CHARTS = "Charts need the extra kvtier[plot]: pip install matplotlib"


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def summary(results: Results) -> list[str]:
    """What a report opens with."""
    own_engine = "command" in results.settings
    return gain.sentences(results) if own_engine else gain.conclusions(results)


def write(results: Results, folder: Path, with_charts: bool = True) -> None:
    title = escape(f"kvtier bench {results.title}")
    parts = [f"<h1>{title}</h1>", _PACED if results.paced else ""]
    parts += [f"<p>{escape(line)}.</p>" for line in summary(results)]
    parts += [f'<p class="note">{escape(note)}</p>' for note in results.notes]
    parts += [f"<pre>{escape(error)}</pre>" for error in results.errors]
    if not can_plot():
        parts.append(f'<p class="note">{escape(NO_CHARTS)}</p>')
    for case, runs in results.cases().items():
        parts += [f"<h2>{escape(case)}</h2>", _figures(runs), *_failures(runs)]
        if with_charts and can_plot():
            parts += _charts(case, runs, results.paced, folder)
    parts += ["<h2>Settings</h2>", _table(("setting", "value"), results.settings.items())]
    about = {"started": results.started} | results.machine | results.versions
    parts += ["<h2>Machine and versions</h2>", _table(("name", "value"), about.items())]
    (folder / "report.html").write_text(
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f"<style>{_STYLE}</style><body>{''.join(parts)}</body></html>",
        encoding="utf-8",
    )


def _charts(case: str, runs: Sequence[Run], paced: bool, folder: Path) -> list[str]:
    asked = [run for run in runs if run.requests]
    counted = [run for run in runs if run.sources]
    if not asked and not counted:
        return []
    from kvtier.tools.bench import charts

    label = f"{case} (paced engine)" if paced else case
    plots = []
    if asked:
        plots += [charts.over_time(label, asked), charts.distribution(label, asked)]
        name = re.sub(r"[^a-z0-9]+", "-", case.lower())
        (folder / f"ttft-{name}.svg").write_text(plots[0], encoding="utf-8")
    if counted:
        plots.append(charts.sources(label, counted))
    return plots


def _figures(runs: Sequence[Run]) -> str:
    rows: dict[str, list[str]] = {}
    for column, run in enumerate(runs):
        for figure in run.figures:
            limit = f" ({figure.show_limit()})" if figure.limit else ""
            rows.setdefault(figure.name, [""] * len(runs))[column] = figure.show() + limit
    return _table(["", *(run.system for run in runs)], ([name, *rows[name]] for name in rows))


def _failures(runs: Sequence[Run]) -> list[str]:
    errors = Counter((run.system, r.error) for run in runs for r in run.requests if r.error)
    return [
        f"<pre>{escape(f'{system}: {count} failed with {error}')}</pre>"
        for (system, error), count in errors.most_common(10)
    ]


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', head)}{''.join(row('td', cells) for cells in rows)}</table>"
