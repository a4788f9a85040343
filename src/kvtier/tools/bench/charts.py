"""The report's three plots, as SVG text. They need matplotlib, which is the `plot` extra."""

import io
import warnings
from collections.abc import Callable, Sequence

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from kvtier.printable import printable
from kvtier.tools.bench.results import Run, first_token_times

_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # and a $ in it is no formula
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e5e7eb",
    "axes.axisbelow": True,
}
_COLOURS = {
    "floor": "#009e73",
    "no-cache": "#6b7280",
    "kvtier": "#0061c2",
    "nixl": "#d55e00",
    "lmcache-default": "#d55e00",
    "lmcache-eager": "#e69f00",
    "lmcache-driven": "#cc79a7",
    "vllm-offloading": "#009e73",
    "sglang-hicache": "#d55e00",
    "device": "#009e73",
    "ram": "#0061c2",
    "disk": "#56b4e9",
    "remote": "#cc79a7",
    "handoff": "#e69f00",
    "computed": "#6b7280",
}
_LEAST_LABELLED_SHARE = 0.07
Draw = Callable[[Axes, Sequence[Run]], list[str]]  # gives the names for the legend


def over_time(title: str, runs: Sequence[Run]) -> str:
    return _svg(f"Time to first token: {title}", _draw_over_time, runs)


def distribution(title: str, runs: Sequence[Run]) -> str:
    return _svg(f"Distribution: {title}", _draw_distribution, runs)


def sources(title: str, runs: Sequence[Run]) -> str:
    return _svg(f"Prompt tokens by source: {title}", _draw_sources, runs, 1.2 + 0.35 * len(runs))


def _draw_over_time(axes: Axes, runs: Sequence[Run]) -> list[str]:
    for run in runs:
        colour = _colour(run.system)
        answered = [request for request in run.requests if request.ttft and not request.error]
        for measured, alpha in ((False, 0.25), (True, 0.85)):
            sent = [request.sent for request in answered if request.measured == measured]
            times = [request.ttft or 0 for request in answered if request.measured == measured]
            axes.plot(sent, times, "o", color=colour, alpha=alpha, markersize=3.5, mew=0)
        failed = [request.sent for request in run.requests if request.error]
        along_the_top = axes.get_xaxis_transform()
        axes.plot(failed, [0.98] * len(failed), "x", color=colour, transform=along_the_top)
    axes.set_xlabel("seconds into the run (pale: not measured; cross: failed)")
    axes.set_xlim(0, 1.02 * max(1, *(request.sent for run in runs for request in run.requests)))
    times = [r.ttft for run in runs for r in run.requests if r.ttft and not r.error]
    _time_axis(axes, "y", times)
    return [run.system for run in runs]


def _draw_distribution(axes: Axes, runs: Sequence[Run]) -> list[str]:
    for run in runs:
        times = sorted(first_token_times(run.requests))
        # Failed requests stay in the total, so their system's line ends below 100%.
        total = sum(request.measured for request in run.requests)
        if times:
            shares = [rank / total for rank in range(len(times) + 1)]
            axes.step([times[0], *times], shares, where="post", color=_colour(run.system))
    axes.set(ylabel="measured requests", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _time_axis(axes, "x", [t for run in runs for t in first_token_times(run.requests) if t])
    return [run.system for run in runs]


def _draw_sources(axes: Axes, runs: Sequence[Run]) -> list[str]:
    names = sorted({name for run in runs for name in run.sources})
    names.sort(key=lambda name: name == "computed")
    for row, run in enumerate(runs):
        left, total = 0.0, sum(run.sources.values()) or 1
        for name in names:
            share = run.sources.get(name, 0) / total
            bar = axes.barh(row, share, left=left, color=_colour(name))
            if share > _LEAST_LABELLED_SHARE:
                axes.bar_label(bar, [f"{share:.1%}"], label_type="center", color="white")
            left += share
    axes.set_yticks(range(len(runs)), [printable(run.system) for run in runs])
    axes.invert_yaxis()
    axes.set(xlim=(0, 1), xticks=[], frame_on=False)
    return names


def _time_axis(axes: Axes, which: str, times: list[float]) -> None:
    low, high = min(times, default=1) / 1.6, max(times, default=1) * 1.6
    axes.set(**{f"{which}lim": (low, high)})
    axes.set(**{f"{which}scale": "log", f"{which}label": "time to first token"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
    axis.set_major_formatter("{x:g} s")
    axis.set_minor_formatter(NullFormatter())
    axes.grid()


def _svg(title: str, draw: Draw, runs: Sequence[Run], inches_high: float = 3.9) -> str:
    title, text = printable(title), io.StringIO()  # XML cannot hold control characters
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure(figsize=(9, inches_high), layout="constrained")
        names = draw(figure.subplots(), runs)
        patches: list[Artist] = [Patch(color=_colour(name)) for name in names]
        labels = [printable(name) for name in names]
        figure.legend(patches, labels, loc="outside lower center", ncols=5, frameon=False)
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
        metadata = {"Title": title, "Creator": None, "Date": None, "Format": None, "Type": None}
        figure.savefig(text, format="svg", metadata=metadata)
    svg = text.getvalue()
    return svg[svg.index("<svg") :]  # what comes before cannot stand in HTML


def _colour(name: str) -> str:
    return _COLOURS.get(name, "#7c3aed")
