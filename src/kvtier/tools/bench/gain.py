"""kvtier's gain or loss in plain sentences, against no cache and against each peer's best."""

import math
from collections.abc import Sequence
from statistics import variance

from kvtier.tools.bench import offloading
from kvtier.tools.bench.results import FAILED, Figure, Results, Run, failed_requests
from kvtier.tools.bench.sglang.engines import HICACHE

_RIVALS = {
    "no-cache": "no cache",
    "lmcache": "LMCache",
    offloading.NAME: "vLLM's offloading",
    HICACHE: "SGLang's hierarchical cache",
}
_LEVEL = 1.02
_STANDARD_ERRORS = 2
# Cases of `tiers` in which a cache has nothing to do.
_COLD, _DEVICE_HIT = "cold", "device hit"


def conclusions(results: Results) -> list[str]:
    """For each case, LMCache's best mode and kvtier's headline against the others'."""
    lines = []
    for case, runs in results.cases().items():
        heads = {run.system: run.figures[0] for run in runs if run.figures}
        heads = {system: head for system, head in heads.items() if head.name != FAILED}
        modes = [system for system in heads if system.startswith("lmcache")]
        if len(modes) > 1:
            pick = min if heads[modes[0]].better == "lower" else max
            lines.append(f"{case}: LMCache's best is {pick(modes, key=lambda m: heads[m].value)}")
        if ours := heads.pop("kvtier", None):
            ratios = [
                f"{ours.value / head.value:.3g}x {system}"
                for system, head in heads.items()
                if head.name == ours.name and head.value > 0
            ]
            if ratios:
                lines.append(f"{case}: kvtier's {ours.name} is {', '.join(ratios)}")
    return lines


def sentences(results: Results) -> list[str]:
    """The same for a user's own engine, at more length."""
    measured = {
        case: [run for run in runs if run.figures and run.figures[0].name != FAILED]
        for case, runs in results.cases().items()
    }
    # What a tier would have loaded, an engine without a cache computes.
    computed = [run for run in measured.get(_COLD, []) if run.system == "no-cache"]
    lines = []
    for case in sorted(measured, key=lambda case: case in (_COLD, _DEVICE_HIT)):
        runs = measured[case]
        if all(run.system != "no-cache" for run in runs):
            runs = computed + runs
        for ours in runs:
            if ours.system == "kvtier" and (clauses := _clauses(ours, runs)):
                head = ours.figures[0]
                lines.append(
                    f"kvtier is {' and '.join(clauses)}. Its {head.name} is "
                    f"{head.show()}{_failures(ours)} ({case})"
                )
    return lines or ["No gain was measured: that takes figures from kvtier and another system"]


def _clauses(ours: Run, runs: Sequence[Run]) -> list[str]:
    head, clauses = ours.figures[0], []
    for prefix, name in _RIVALS.items():
        modes = [r for r in runs if r.system.startswith(prefix) and r.figures[0].name == head.name]
        if modes:
            best = min(modes, key=lambda run: _cost(run.figures[0]))
            mode = f", its best, as {best.system}" if len(modes) > 1 else ""
            verdict = _verdict(head, best.figures[0])
            clauses.append(f"{verdict} {name} ({best.figures[0].show()}{mode}{_failures(best)})")
    return clauses


def _cost(figure: Figure) -> float:
    value = max(figure.value, 1e-9)  # throughput is 0 when every request fails
    return value if figure.better == "lower" else 1 / value


def _verdict(our: Figure, their: Figure) -> str:
    ours, theirs = _cost(our), _cost(their)
    ratio = max(ours, theirs) / min(ours, theirs)
    if ratio < _LEVEL:
        return "level with"
    samples = [figure.samples for figure in (our, their) if len(figure.samples) > 1]
    error = math.sqrt(sum(variance(each) / len(each) for each in samples))
    if abs(our.value - their.value) < _STANDARD_ERRORS * error:
        return "within the noise of"
    times = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
    return f"{times} times faster than" if ours < theirs else f"{times} times slower than"


def _failures(run: Run) -> str:
    failed = failed_requests(run.requests).value
    return f", but {failed} of its {len(run.requests)} requests failed" if failed else ""
