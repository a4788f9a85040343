"""Whether one run of a benchmark is worse than another by more than the noise."""

import math
from statistics import variance
from typing import NamedTuple

from kvtier.errors import UserError
from kvtier.tools.bench.options import EngineName, ModelShape
from kvtier.tools.bench.results import FAILED, Figure, Results

_STANDARD_ERRORS = 3


class Change(NamedTuple):
    text: str
    worse: bool


def compare(old: Results, new: Results, tolerance: float) -> list[Change]:
    """How each of `old`'s figures changed. One that `new` lacks counts as worse."""
    _check_comparable(old, new)
    later = {(run.system, run.case, f.name): f for run in new.runs for f in run.figures}
    changes = [Change(error.partition("\n")[0], True) for error in new.errors]
    for run in old.runs:
        for before in run.figures:
            after = later.get((run.system, run.case, before.name))
            text = f"{run.system}, {run.case}, {before.name}: {before.show()} -> "
            text += after.show() if after else "missing"
            changes.append(Change(text, after is None or _is_worse(before, after, tolerance)))
    return changes


def _is_worse(old: Figure, new: Figure, tolerance: float) -> bool:
    loss = new.value - old.value if old.better == "lower" else old.value - new.value
    if old.name == FAILED:
        return loss > 0
    # Only the old spread counts as noise: a new run that became erratic must not excuse itself.
    spread = variance(old.samples) if len(old.samples) > 1 else 0
    error = math.sqrt(sum(spread / max(1, len(figure.samples)) for figure in (old, new)))
    return loss > max(tolerance * abs(old.value), _STANDARD_ERRORS * error, old.noise)


def _conditions(results: Results) -> dict[str, object]:
    unsaved = {"shape": ModelShape.DENSE, "engine": EngineName.VLLM}  # by earlier releases
    kind = {"benchmark": results.benchmark, "paced": results.paced}
    return kind | unsaved | results.settings | results.machine


def _check_comparable(old: Results, new: Results) -> None:
    before, after = _conditions(old), _conditions(new)
    differences = [
        f"{name} ({before.get(name)} and {after.get(name)})"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    if differences:
        raise UserError(
            f"the results differ in {', '.join(differences[:5])}: "
            "run both with the same settings on the same machine"
        )
    if not old.runs:
        raise UserError("the old results hold no figures: run that benchmark again")
    absent = {run.system for run in old.runs} - {run.system for run in new.runs}
    if absent and not new.errors:
        raise UserError(f"the new results lack {', '.join(sorted(absent))}: use the same --systems")
