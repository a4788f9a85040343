"""Load or recompute: a request waits for KV only as long as computing it would take."""

from collections.abc import Sequence
from typing import NamedTuple

from kvtier.engine.scheduler.prefill_speed import PrefillSpeed

_NEGLIGIBLE_SECONDS = 0.02  # about a step, and below what the estimates can tell apart
_UNKNOWN_TIMEOUT_SECONDS = 60.0
_TIMEOUT_FACTOR = 2


class Option(NamedTuple):
    """Load up to this token after so long a wait, and compute the rest."""

    end: int
    seconds: float


def best(speed: PrefillSpeed, start: int, options: Sequence[Option]) -> Option:
    """The option that gets to the first token soonest. It ends at `start` if computing does."""
    chosen, most_saved = Option(start, 0.0), 0.0
    for option in sorted(options):
        if option.end <= start:
            continue
        if not speed.known:
            chosen = option
            continue
        saved = speed.seconds_for(start, option.end)
        if option.seconds >= _NEGLIGIBLE_SECONDS:
            saved -= option.seconds
        if saved >= most_saved:
            chosen, most_saved = option, saved
    return chosen


def worth_waiting(speed: PrefillSpeed, start: int, option: Option) -> bool:
    return best(speed, start, [option]) == option


def read_timeout(speed: PrefillSpeed, start: int, end: int) -> float:
    """How long a load's reads may take before the rest is given up."""
    if not speed.known:
        return _UNKNOWN_TIMEOUT_SECONDS
    return 1 + _TIMEOUT_FACTOR * speed.seconds_for(start, end)
