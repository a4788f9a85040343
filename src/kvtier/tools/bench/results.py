"""What a benchmark found, and its JSON and CSV files."""

import csv
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from kvtier.errors import UserError
from kvtier.settings.sizes import format_size

FAILED = "failed requests"
Better = Literal["higher", "lower"]


class Figure(Struct):
    name: str
    value: float
    unit: str
    better: Better
    samples: list[float] = []
    limit: float | None = None  # the hardware's figure that `value` is compared with
    noise: float = 0  # a change up to this size means nothing, however small `value` is

    def show(self, value: float | None = None) -> str:
        value = self.value if value is None else value
        if self.unit in ("B", "B/s"):
            return format_size(value) + self.unit[1:]
        digits = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return f"{digits} {self.unit}".strip()

    def show_limit(self) -> str:
        return f"{self.value / self.limit:.2f}x of {self.show(self.limit)}" if self.limit else ""


class Request(Struct):
    """Times are in seconds, and `sent` counts from the start of the run."""

    sent: float
    user: int = 0
    turn: int = 0
    measured: bool = True  # false for preparation and warm-up
    ttft: float | None = None
    latency: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    reusable_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say
    error: str | None = None


class Run(Struct):
    """One system on one case of a workload. The first figure is its headline."""

    system: str
    case: str
    figures: list[Figure]
    requests: list[Request] = []
    sources: dict[str, float] = {}


class Results(Struct):
    benchmark: str
    paced: bool
    settings: dict[str, Any]
    machine: dict[str, str] = {}
    versions: dict[str, str] = {}
    started: str = ""
    runs: list[Run] = []
    errors: list[str] = []
    notes: list[str] = []  # how it was sized, and what was left out

    @property
    def title(self) -> str:
        return self.benchmark + (" (paced engine, not a GPU)" if self.paced else "")

    def cases(self) -> dict[str, list[Run]]:
        return {run.case: [r for r in self.runs if r.case == run.case] for run in self.runs}


def summarise(
    name: str,
    samples: Sequence[float],
    average: Callable[[Sequence[float]], float] = statistics.median,
    unit: str = "s",
    better: Better = "lower",
) -> list[Figure]:
    """One figure, or none if no request gave a sample."""
    return [Figure(name, average(samples), unit, better, list(samples))] if samples else []


def first_token_times(requests: Iterable[Request]) -> list[float]:
    return [r.ttft for r in requests if r.measured and not r.error and r.ttft is not None]


def failed_requests(requests: Iterable[Request]) -> Figure:
    return Figure(FAILED, len([request for request in requests if request.error]), "", "lower")


def load(path: Path) -> Results:
    """Read a results.json, given the file or its folder."""
    path = path / "results.json" if os.path.isdir(path) else path
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Results)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(
            f"cannot read {path}: {error}. Give a benchmark's results.json, in UTF-8"
        ) from None


def save(results: Results, folder: Path) -> None:
    (folder / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    head = ("benchmark", "paced", "system", "case")
    figures: list[Sequence[object]] = [(*head, "figure", "value", "unit", "better", "limit")]
    requests: list[Sequence[object]] = [(*head, *Request.__struct_fields__)]
    for run in results.runs:
        key = (results.benchmark, results.paced, run.system, run.case)
        figures += [(*key, f.name, f.value, f.unit, f.better, f.limit) for f in run.figures]
        requests += [(*key, *msgspec.structs.astuple(request)) for request in run.requests]
    about = results.settings | results.versions | results.machine
    _write_csv(folder / "figures.csv", figures)
    _write_csv(folder / "requests.csv", requests)
    _write_csv(folder / "settings.csv", [("name", "value"), *about.items()])


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
