"""Byte sizes as people type and read them."""

import re
from decimal import Decimal

from kvtier.errors import UserError
from kvtier.settings.durations import parse_duration

_SIZE = re.compile(r"(?P<number>[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?P<unit>[A-Za-z]*)")
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SMALLEST_BARE_NUMBER = 1_000_000
_LARGEST = 2**62


def parse_size(text: str) -> int:
    """Bytes in `50GB`, `50 gb`, `50G` or `0.5TiB`. GB is 10^9 and GiB is 2^30."""
    shown = repr(text[:40])
    if "," in text:
        raise UserError(f"{shown} is ambiguous: write it without a comma, like 1.5GB or 1500GB")
    match = _SIZE.fullmatch(text.strip())
    if match is None or (match["unit"] and match["unit"].lower() not in _UNITS):
        raise UserError(f"{shown} is not a size: write a number and a unit, like 50GB or 0.5TiB")
    number, unit = Decimal(match["number"]), match["unit"]
    if not unit and 0 < number < _SMALLEST_BARE_NUMBER:
        raise UserError(f"{shown} is ambiguous: add a unit, like {number}GB")
    if len(unit) > 1 and unit[0].isupper() and unit[-1] == "b":
        raise UserError(f"{shown} is ambiguous: b may mean bits. Write {number}{unit[:-1]}B")
    size = int(number * _UNITS.get(unit.lower(), 1))
    if size > _LARGEST:
        raise UserError(f"{shown} is too large for a size: check the unit")
    return size


def parse_rate(text: str, seconds: int) -> int:
    """Bytes in that many seconds, of `2GB/s`, `500MBps`, `2TB per day` or a bare `2TB`."""
    if "bps" in text or "bit" in text:
        raise UserError(f"{text[:40]!r} is ambiguous: b may mean bits. Write bytes, like 2GB/s")
    size, *period = re.split(r"/|\bper\b", re.sub(r"(?i)(?<=b)ps\s*$", "/s", text), maxsplit=1)
    if not period:
        return parse_size(size)
    unit = period[0].strip()
    length = parse_duration(unit if unit[:1].isdigit() else f"1{unit or '?'}")
    if not length:
        raise UserError(f"{text[:40]!r} is not a rate: write it like 2GB/s or 2TB/day")
    return int(parse_size(size) * seconds // Decimal(str(length)))


def exact_size(size: int) -> str:
    """The shortest text that `parse_size` reads back as the same."""
    units = ("B", "kB", "MB", "GB", "TB", "KiB", "MiB", "GiB", "TiB")
    texts = [f"{size / _UNITS[unit.lower()]:.3f}".rstrip("0").rstrip(".") + unit for unit in units]
    return min((text for text in [*texts, f"{size}B"] if parse_size(text) == size), key=len)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.4g} TB"
