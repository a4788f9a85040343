"""Keeps a cause that persists from filling the log."""

import logging
from collections import OrderedDict

QUIET_SECONDS = 60.0  # well over an engine's pause between retries
_REMEMBERED_LINES = 256


class DropRepeats(logging.Filter):
    """Passes a line again only after it has stayed away for `QUIET_SECONDS`."""

    def __init__(self) -> None:
        super().__init__()
        self._last_seen: OrderedDict[str, float] = OrderedDict()

    def filter(self, record: logging.LogRecord) -> bool:
        line = record.getMessage()
        earlier = self._last_seen.pop(line, None)
        self._last_seen[line] = record.created
        if len(self._last_seen) > _REMEMBERED_LINES:
            self._last_seen.popitem(last=False)
        return earlier is None or record.created - earlier > QUIET_SECONDS
