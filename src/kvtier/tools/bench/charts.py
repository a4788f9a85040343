"""The report's three plots, as SVG text."""

import math
from collections.abc import Callable, Sequence
from html import escape

from kvtier.tools.bench.results import Run, first_token_times

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 860, 120, 830, 66, 320
_COLOURS = {
    "floor": "#009e73",
    "no-cache": "#6b7280",
    "kvtier": "#0061c2",
    "nixl": "#d55e00",
    "lmcache-default": "#d55e00",
    "lmcache-eager": "#e69f00",
    "lmcache-driven": "#cc79a7",
    "vllm-offloading": "#009e73",
    "device": "#009e73",
    "ram": "#0061c2",
    "disk": "#56b4e9",
    "remote": "#cc79a7",
    "handoff": "#e69f00",
    "computed": "#6b7280",
}
Scale = Callable[[float], float]


def over_time(title: str, runs: Sequence[Run]) -> str:
    requests = [request for run in runs for request in run.requests]
    end = max(1.0, *(request.sent for request in requests))
    step = next(s for s in _round_numbers(0, 8) if end / s <= 10)
    x = _linear(0, end * 1.02, _LEFT, _RIGHT)
    y, y_ticks = _logarithmic([r.ttft for r in requests if r.ttft], _BOTTOM, _TOP)
    x_ticks = {x(tick): f"{tick:g}" for tick in range(0, int(end) + 1, int(step))}
    caption = "seconds into the run (pale: not measured; cross: failed)"
    parts = _axes(x_ticks, y_ticks, caption, "time to first token")
    for run in runs:
        colour = _colour(run.system)
        for request in run.requests:
            if request.error:
                parts.append(_text(x(request.sent), _TOP + 4, "\N{MULTIPLICATION X}", fill=colour))
            elif request.ttft:
                parts.append(
                    f'<circle cx="{x(request.sent):.1f}" cy="{y(request.ttft):.1f}" r="2.6" '
                    f'fill="{colour}" opacity="{0.85 if request.measured else 0.25}"/>'
                )
    return _svg(f"Time to first token: {title}", [run.system for run in runs], parts)


def distribution(title: str, runs: Sequence[Run]) -> str:
    times = {run.system: sorted(first_token_times(run.requests)) for run in runs}
    x, x_ticks = _logarithmic([time for each in times.values() for time in each], _LEFT, _RIGHT)
    y = _linear(0, 1, _BOTTOM, _TOP)
    y_ticks = {y(share / 100): f"{share}%" for share in range(0, 101, 25)}
    parts = _axes(x_ticks, y_ticks, "time to first token", "measured requests")
    for run in runs:
        # Failed requests stay in the total, so their system's line ends below 100%.
        total = sum(request.measured for request in run.requests)
        points = " ".join(
            f"{x(time):.1f},{y((rank + rise) / total):.1f}"
            for rank, time in enumerate(times[run.system])
            for rise in (0, 1)
        )
        colour = _colour(run.system)
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
    return _svg(f"Distribution: {title}", list(times), parts)


def sources(title: str, runs: Sequence[Run]) -> str:
    names = sorted({name for run in runs for name in run.sources}, key=lambda n: n == "computed")
    parts = []
    for row, run in enumerate(runs):
        left, top = float(_LEFT), _TOP + 32 * row
        parts.append(_text(_LEFT - 8, top + 16, run.system, "end"))
        for name in names:
            share = run.sources.get(name, 0) / (sum(run.sources.values()) or 1)
            width = share * (_RIGHT - _LEFT)
            parts.append(_box(left, top, width, 24, _colour(name)))
            if width > 44:
                parts.append(_text(left + width / 2, top + 16, f"{share:.1%}", fill="white"))
            left += width
    return _svg(f"Prompt tokens by source: {title}", names, parts, _TOP + 32 * len(runs) + 8)


def _round_numbers(low_power: int, high_power: int) -> list[float]:
    return [digit * 10.0**power for power in range(low_power, high_power) for digit in (1, 2, 5)]


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _logarithmic(times: list[float], start: float, end: float) -> tuple[Scale, dict[float, str]]:
    marks = _round_numbers(-6, 7)
    low = max((mark for mark in marks if mark < min(times, default=1)), default=marks[0])
    high = min(mark for mark in marks if mark > max(times, default=1))
    position = _linear(math.log(low), math.log(high), start, end)
    ticks = {position(math.log(mark)): f"{mark:g} s" for mark in marks if low <= mark <= high}
    return lambda time: position(math.log(max(time, low))), ticks


def _axes(xs: dict[float, str], ys: dict[float, str], x_name: str, y_name: str) -> list[str]:
    parts = [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, x_name)]
    parts.append(f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 56, y_name)}</g>')
    for x, label in xs.items():
        parts += [_box(x, _TOP, 1, _BOTTOM - _TOP, "#e5e7eb"), _text(x, _BOTTOM + 18, label)]
    for y, label in ys.items():
        parts += [_box(_LEFT, y, _RIGHT - _LEFT, 1, "#e5e7eb")]
        parts += [_text(_LEFT - 8, y + 4, label, "end")]
    return parts


def _svg(title: str, legend: list[str], parts: list[str], height: int = _BOTTOM + 52) -> str:
    head = [_box(0, 0, _WIDTH, height, "white")]
    head.append(f'<g font-size="15" font-weight="bold">{_text(12, 22, title, "start")}</g>')
    left = _LEFT
    for name in legend:
        head += [_box(left, 38, 11, 11, _colour(name)), _text(left + 16, 48, name, "start")]
        left += 36 + 7 * len(name)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'font-family="sans-serif" font-size="12"><title>{escape(title)}</title>'
        f"{''.join(head + parts)}</svg>"
    )


def _colour(name: str) -> str:
    return _COLOURS.get(name, "#7c3aed")


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", fill: str = "#1f2937") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{fill}">{escape(text)}</text>'
