"""The facts about a request that the policy learns from, each cut into a few levels."""

import math

from msgspec import Struct

from kvtier.protocol import Stop

Trait = tuple[str | int, ...]  # a name and a level

_LATENESS_LEVELS = 12
_NEWEST_GAP = 0.2  # its weight in a conversation's lateness
_TOP_LEVEL = 20  # of a logarithmic scale, so that no input makes traits without end


class Past(Struct, frozen=True, gc=False):
    """What earlier requests tell of a prompt."""

    extends: bool = False  # holds the whole of an earlier chain, as a conversation's next turn does
    repeats: int = 0
    gap: float = 0.0  # seconds since the last of them
    lateness: float = 0.5  # its gaps' mean rank among those of like turns, from 0 to 1

    def after(self, extends: bool, gap: float, lateness: float) -> "Past":
        repeats = 1 + (self.repeats if extends == self.extends else 0)
        lateness = self.lateness + _NEWEST_GAP * (lateness - self.lateness)
        return Past(extends, repeats, gap, lateness)


def of_prompt(past: Past, chunks: int, new_chunks: int) -> list[Trait]:
    return [
        ("length", _log(chunks) // 2),
        ("kind", past.extends, min(_log(past.repeats), 4), (_log(new_chunks) + 1) // 2),
    ]


def of_ending(output_tokens: int, stop: Stop) -> list[Trait]:
    """Two scales, half a level apart, tell lengths apart finely and keep each level well fed."""
    facts: list[Trait] = [("stop", stop)] if stop else []
    if output_tokens:
        facts += [("output", _log(output_tokens)), ("shifted", _log(output_tokens * math.sqrt(2)))]
    return facts


def of_gaps(past: Past) -> list[Trait]:
    if not past.repeats:
        return []
    return [("lateness", int(past.lateness * _LATENESS_LEVELS)), ("gap", _log(past.gap))]


def _log(value: float) -> int:
    return min(int(value).bit_length(), _TOP_LEVEL)
