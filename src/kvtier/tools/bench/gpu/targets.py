"""What a GPU is meant to reach, and whether the figures do."""

import math
from collections.abc import Sequence

from msgspec import Struct

from kvtier.engine.copiers.trials import PAGE_SIZES
from kvtier.tools.bench.results import Figure


class Verdict(Struct):
    name: str
    measured: str
    target: str
    met: bool


def judge(figures: Sequence[Figure]) -> list[Verdict]:
    """Each takes the worst of its figures, over both directions and its kinds of page."""
    found = {figure.name: figure.value / (figure.limit or 1) for figure in figures}

    def worst(names: list[str]) -> float:
        """A missing figure makes it NaN, which meets no target."""
        return min(map(found.__getitem__, names)) if found.keys() >= set(names) else math.nan

    def copies(title: str, kinds: Sequence[str], least: float) -> Verdict:
        ratio = worst([f"{way}, {kind} pages" for way in ("load", "store") for kind in kinds])
        shown = _shown(ratio, "{:.0%} of a pinned copy")
        return Verdict(title, shown, f"{least:.0%} or more", ratio >= least)

    lost = 1 - worst([f"model speed beside copies, {kind} pages" for kind in PAGE_SIZES])
    slower, seconds = _shown(lost, "{:.1%} slower"), worst(["self-test"])
    return [
        copies("64 KiB pages", ["64 KiB"], 0.9),
        copies("8 KiB and mixed pages", ["8 KiB", "mixed"], 0.75),
        Verdict("the model while copies run", slower, "3% or less", lost <= 0.03),
        Verdict("the self-test", _shown(seconds, "{:.2f} s"), "under 2 s", seconds < 2),
    ]


def _shown(value: float, template: str) -> str:
    return "not measured" if math.isnan(value) else template.format(value)
