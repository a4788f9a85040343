"""The age limit. It counts in Unix time, which goes on while the server is stopped."""

import math

from kvtier.core.index.entry import Entry

SWEEPS_PER_LIMIT = 16


class Ages:
    """Each sweep takes what would pass the limit before the next, so nothing ever passes it."""

    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self.unix_time = self.began = 0.0
        self.cutoff = -math.inf  # what was stored before this has gone

    def sweep_is_due(self, unix_time: float) -> bool:
        self.unix_time = unix_time
        if not self.began or unix_time < self.began:  # the clock may be set back
            self.began = unix_time
        if self.limit is None or unix_time - self.limit < self.cutoff:
            return False
        self.cutoff = unix_time - self.limit + self.limit / SWEEPS_PER_LIMIT
        return True

    def is_too_old(self, entry: Entry) -> bool:
        return entry.stored < self.cutoff

    def note_stored(self, entry: Entry, stored: float) -> None:
        """Call before it gets a chunk that was stored then."""
        if self.limit is not None:
            has_chunks = entry.ram or entry.disk or (entry.remote and entry.remote.mask)
            entry.stored = min(entry.stored, stored) if has_chunks else stored
