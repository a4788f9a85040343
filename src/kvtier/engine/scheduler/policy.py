"""Load or recompute: whether a hit that is not in RAM yet is worth waiting for."""

from kvtier.engine.scheduler.prefill_speed import PrefillSpeed

_MOST_DELAYED = 4
_NEGLIGIBLE_SECONDS = 0.02  # about a step, and below what the estimates can tell apart
_UNMEASURED_TIMEOUT_SECONDS = 60.0


def worth_waiting(speed: PrefillSpeed, seconds: float, tokens: int, others: int) -> bool:
    """Recomputing delays the others in the batch too, and waiting delays nobody else."""
    if not speed.measured or seconds < _NEGLIGIBLE_SECONDS:
        return True
    return seconds <= speed.seconds_for(tokens) * min(1 + others, _MOST_DELAYED)


def read_timeout(speed: PrefillSpeed, tokens: int) -> float:
    """How long a load's reads may take before it is given up."""
    if not speed.measured:
        return _UNMEASURED_TIMEOUT_SECONDS
    return 1 + _MOST_DELAYED * speed.seconds_for(tokens)
