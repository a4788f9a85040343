"""Why recent positions have gone."""

from array import array

from kvtier.core.index.listener import Reason

_PLACES = 1 << 17
_REASONS = list(Reason)
_TAG = (1 << 64) - 16  # a place has the bits of a hash, and a reason in the last four


class Losses:
    """A fixed table, where a newer loss may overwrite an older one. A clear allocates nothing."""

    def __init__(self) -> None:
        self._places = array("Q", [0]) * _PLACES

    def note(self, prefix_hash: bytes, reason: Reason) -> None:
        number = int.from_bytes(prefix_hash)
        self._places[(number >> 64) % _PLACES] = (number & _TAG) | (_REASONS.index(reason) + 1)

    def why(self, prefix_hash: bytes) -> Reason | None:
        number = int.from_bytes(prefix_hash)
        place = self._places[(number >> 64) % _PLACES]
        if place and (place & _TAG) == (number & _TAG):
            return _REASONS[place % 16 - 1]
        return None
