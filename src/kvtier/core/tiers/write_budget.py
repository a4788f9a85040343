"""Which chunks are written to disk when its writes are rationed."""

from collections import deque

_DAY = 86_400.0
_MINUTE = 60.0
_DEMAND_HALF_LIFE = _DAY / 12
_GRADES = 200


class WriteBudget:
    """Admits at most `bytes_per_day` in any 24 hours, and prefers the worthiest chunks.

    Credit comes in evenly, and a quiet night saves some up. A chunk is admitted when the credit
    would also cover all the worthier bytes offered lately, so the bar rises with demand.
    """

    def __init__(self, bytes_per_day: int, now: float) -> None:
        self._budget = bytes_per_day
        self._credit = bytes_per_day / 8
        self._credited_at = now
        self._demand = [0.0] * _GRADES  # recent bytes, by worth
        self._faded_at = now
        self._minutes: deque[tuple[float, int]] = deque()  # when each expires, and its bytes
        self._spent = 0  # in those minutes

    def resize(self, bytes_per_day: int, now: float) -> None:
        """What has been written in the last day still counts."""
        self._advance(now)
        self._credit += max(0, bytes_per_day - self._budget) / 8
        self._credit = min(self._credit, bytes_per_day / 2)
        self._budget = bytes_per_day

    def admit(self, size: int, worth: float, now: float) -> bool:
        self._advance(now)
        grade = min(max(int(worth * _GRADES), 0), _GRADES - 1)
        self._demand[grade] += size
        worthier = sum(self._demand[grade + 1 :])
        # One chunk may overdraw the credit, or a budget of a few chunks would admit none.
        if worthier >= self._credit or worthier + size > self._budget - self._spent:
            return False
        self._book(size, now)
        return True

    def _advance(self, now: float) -> None:
        if now > self._credited_at:
            earned = self._budget * (now - self._credited_at) / _DAY
            self._credit, self._credited_at = min(self._credit + earned, self._budget / 2), now
        if now - self._faded_at >= _MINUTE:
            fade = 0.5 ** ((now - self._faded_at) / _DEMAND_HALF_LIFE)
            self._demand, self._faded_at = [size * fade for size in self._demand], now
        while self._minutes and self._minutes[0][0] < now:
            self._spent -= self._minutes.popleft()[1]

    def _book(self, size: int, now: float) -> None:
        self._credit -= size
        self._spent += size
        if self._minutes and self._minutes[-1][0] >= now + _DAY:
            expiry, booked = self._minutes.pop()
            self._minutes.append((expiry, booked + size))
        else:
            self._minutes.append((now + _DAY + _MINUTE, size))
