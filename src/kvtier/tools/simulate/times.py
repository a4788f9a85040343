"""The unit of a trace's timestamps, which the trace does not state."""

import logging
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

log = logging.getLogger(__name__)


class TimeUnit(StrEnum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"


PER_SECOND = {TimeUnit.S: 1, TimeUnit.MS: 10**3, TimeUnit.US: 10**6, TimeUnit.NS: 10**9}
TIME_UNIT_HELP = "The unit of the trace's timestamps. Default: ms."
_UNIX_SECONDS = (1.4e9, 4.2e9)  # from 2014 to 2103
_FEWEST_TO_JUDGE = 10


def warn_unless_milliseconds(path: Path, timestamps: Mapping[int, float]) -> None:
    """They are by line. Any number could be milliseconds, so it is still taken for those."""
    line = min(timestamps, key=timestamps.__getitem__)
    first, span = timestamps[line], max(timestamps.values()) - timestamps[line]
    for unit, per_second in PER_SECOND.items():
        if _UNIX_SECONDS[0] <= first / per_second <= _UNIX_SECONDS[1]:
            if unit is not TimeUnit.MS:
                _warn(path, f"{first:.0f} on line {line} looks like Unix time in {unit}", unit)
            return
    if len(timestamps) >= _FEWEST_TO_JUDGE and 0 < span < len(timestamps):
        _warn(path, f"{len(timestamps):,} requests then come within {span:g} ms", TimeUnit.S)


def _warn(path: Path, doubt: str, unit: TimeUnit) -> None:
    log.warning(
        "%s: timestamps are read as milliseconds, but %s. Give --time-unit %s, or else ms",
        *(path, doubt, unit),
    )
