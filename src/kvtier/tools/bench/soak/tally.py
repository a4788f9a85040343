"""What a soak has covered and found, as figures, and whether that makes it a success."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvtier.protocol import TIERS
from kvtier.tools.bench.options import ModelShape
from kvtier.tools.bench.results import Figure
from kvtier.tools.bench.soak.verdicts import Verdict

WRONG = "wrong 8-byte words"


@dataclass
class ModelTally:
    shape: ModelShape
    verdicts: Sequence[Verdict]
    sources: Mapping[str, float]  # its surviving engine's prompt tokens
    counts: Mapping[str, int]  # of each kind of traffic that it has to have seen


def findings(models: Sequence[ModelTally]) -> list[Figure]:
    verdicts = [verdict for model in models for verdict in model.verdicts]
    verified = sum(verdict.full_bytes + verdict.window_bytes for verdict in verdicts)
    return [
        Figure(WRONG, sum(verdict.wrong_words for verdict in verdicts), "", "lower"),
        Figure("KV verified", verified, "B", "higher"),
    ]


def coverage(models: Sequence[ModelTally]) -> Iterator[Figure]:
    """Each is zero if the run never came to what it counts."""
    for model in models:
        shape, verdicts = model.shape, model.verdicts
        counts = {"tokens verified": sum(verdict.tokens for verdict in verdicts)}
        counts |= {f"tokens from {tier}": int(model.sources.get(tier, 0)) for tier in TIERS}
        counts["salted tenants verified"] = len({verdict.tenant for verdict in verdicts} - {0})
        for name, count in (counts | dict(model.counts)).items():
            yield Figure(f"{shape}, {name}", count, "", "higher")
        if shape is not ModelShape.DENSE:
            windows = sum(verdict.window_bytes for verdict in verdicts)
            yield Figure(f"{shape}, windows verified", windows, "B", "higher")


def never_exercised(covered: Sequence[Figure]) -> str:
    names = [figure.name for figure in covered if not figure.value]
    return f"The run never came to these: {'; '.join(names)}" if names else ""
