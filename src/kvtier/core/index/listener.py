"""How the index tells of changes, so that nothing has to rescan it."""

from enum import StrEnum

from kvtier.core.index.entry import Entry


class Reason(StrEnum):
    """Why tokens missed. The values are labels of a metric."""

    NEVER_STORED = "never stored"
    EVICTED = "evicted"
    LOST = "lost with its disk"
    CLEARED = "cleared"
    LATE = "too late"
    CHEAPER = "cheaper to recompute"
    CHECKSUM = "failed its checksum"
    NAMESPACE = "another namespace"
    NO_CHECKPOINT = "no checkpoint"
    OTHER_MACHINE = "not on every machine"
    TOO_OLD = "past the age limit"
    # These are never why a chunk has gone.
    SALT = "another salt"
    DIVERGED = "prompt differs"
    PARTIAL = "partial chunk"
    EVERY_TOKEN = "needs every token"
    UNCACHEABLE = "not cacheable"


class IndexListener:
    """It is called in the middle of a change, so it only takes notes. `level` is a tier's."""

    def added(self, entry: Entry, mask: int, level: int) -> None:
        """These chunks of a kept entry have come to a tier, or can be read from it again."""

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        """They have left it."""

    def delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        """They were on their way to RAM, and are not coming for now."""

    def all_changed(self) -> None:
        """A whole tier has been cleared, has stopped answering, or answers again."""
