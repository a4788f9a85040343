"""How fast a tier reads or writes."""

_HALF_LIFE_SECONDS = 2.0


class Meter:
    """Bytes per second of the time that at least one operation was running."""

    def __init__(self) -> None:
        self.running = 0
        self.total_bytes = 0
        self._bytes = 0.0
        self._seconds = 0.0
        self._updated = 0.0

    @property
    def speed(self) -> float | None:
        return self._bytes / self._seconds if self._bytes and self._seconds else None

    def start(self, now: float) -> None:
        self._pass_time(now)
        self.running += 1

    def stop(self, now: float, moved: int) -> None:
        self._pass_time(now)
        self.running -= 1
        self._bytes += moved
        self.total_bytes += moved

    def forget(self) -> None:
        self._bytes = self._seconds = 0.0

    def _pass_time(self, now: float) -> None:
        if self.running:
            elapsed = now - self._updated
            kept = 0.5 ** (elapsed / _HALF_LIFE_SECONDS)
            self._seconds = self._seconds * kept + elapsed
            self._bytes *= kept
        self._updated = now
