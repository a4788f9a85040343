"""Lengths of time as people type them."""

import re

from kvtier.errors import UserError

_DURATION = re.compile(r"(?P<number>[0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*(?P<unit>[A-Za-z]*)")
_UNITS = {
    name: seconds
    for names, seconds in (
        (("ms", "msec", "millisecond", "milliseconds"), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hrs", "hour", "hours"), 3600),
        (("d", "day", "days"), 86_400),
        (("w", "week", "weeks"), 604_800),
    )
    for name in names
}


def parse_duration(text: str) -> float:
    """Seconds in `90`, `500ms`, `90s`, `30 min`, `24h` or `7d`."""
    shown, match = repr(text[:40]), _DURATION.fullmatch(text.strip())
    if match is None or match["unit"].lower() not in _UNITS:
        raise UserError(
            f"{shown} is not a time: write one number and a unit, like 30min, 24h or 7d"
        )
    if match["unit"] == "M":
        raise UserError(f"{shown} is ambiguous: M may mean months. Write min, or days")
    return float(match["number"]) * _UNITS[match["unit"].lower()]
