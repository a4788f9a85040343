"""What a GPU is meant to reach, and whether the figures do."""

from collections.abc import Sequence

from msgspec import Struct

from kvtier.bench.results import Figure


class Verdict(Struct):
    name: str
    measured: str
    target: str
    met: bool


def judge(figures: Sequence[Figure]) -> list[Verdict]:
    """Each takes the worst of its figures, over both directions and its kinds of page."""
    by_name = {figure.name: figure for figure in figures}

    def worst_ratio(names: list[str]) -> float:
        return min(by_name[name].value / (by_name[name].limit or 0) for name in names)

    def copies(title: str, kinds: Sequence[str], least: float) -> Verdict:
        ratio = worst_ratio([f"{way}, {kind} pages" for way in ("load", "store") for kind in kinds])
        return Verdict(
            title, f"{ratio:.0%} of a pinned copy", f"{least:.0%} or more", ratio >= least
        )

    lost = 1 - worst_ratio([name for name in by_name if name.startswith("model speed")])
    seconds = by_name["self-test"].value
    return [
        copies("64 KiB pages", ["64 KiB"], 0.9),
        copies("8 KiB and mixed pages", ["8 KiB", "mixed"], 0.75),
        Verdict("the model while copies run", f"{lost:.1%} slower", "3% or less", lost <= 0.03),
        Verdict("the self-test", f"{seconds:.2f} s", "under 2 s", seconds < 2),
    ]
