"""What a lower tier's back end does. A new one is a file with a subclass of one of these."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from kvtier.core.tiers.ops import ChunkRef, Outcome, StoredChunk

FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class LostError(OSError):
    """The place that held all of a back end's chunks has gone."""


class RefusedError(OSError):
    """The store answers, but will not do this."""


class RunawayError(OSError):
    """A client is past saving, and may yet write to the pool. So its process has to end."""


class UndeletedError(OSError):
    """Only these could not be deleted."""

    def __init__(self, refs: list[ChunkRef], cause: OSError) -> None:
        super().__init__(cause.errno, cause.strerror, cause.filename)
        self.refs = refs


class Backend(ABC):
    """Every method blocks, may run on several threads at once, and raises on an I/O error."""

    name: str
    secrets: tuple[str, ...] = ()

    @abstractmethod
    def check(self) -> None:
        """Raise unless it works. After a failure this is all that it is asked, until it passes."""

    @abstractmethod
    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome: ...

    @abstractmethod
    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        """Under an age limit, each one's age counts from its Unix time in `stored`."""

    @abstractmethod
    def delete(self, refs: list[ChunkRef]) -> None: ...

    @abstractmethod
    def wipe(self) -> None:
        """Put all of kvtier's chunks out of reach for good, and touch nothing else."""

    def describe(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return text[:400]


class LocalBackend(Backend):
    """Only this server writes to it, so it is listed once and never asked."""

    purged = 0  # chunks so far

    @abstractmethod
    def scan(self, cursor: int) -> tuple[list[StoredChunk], int | None]:
        """Some of its chunks, and the cursor for the next call. The first cursor is 0."""

    @abstractmethod
    def purge(self) -> None:
        """Free the space of what has been wiped."""


class RemoteBackend(Backend):
    """Other servers write to it too, so it is asked for each prefix.

    An entry's name has its tenant in it. Under an age limit, an older entry counts as absent.
    A write skips the entries that are there.
    """

    small_reads = 0  # how many it wants at once, if more than the tier's depth
    has_unlabelled = False  # whether a release has written to it without tenants in the names

    def attach(self, fd: int, pool: memoryview) -> None:
        """It is shown the pool, and the file that holds it, before any other call."""

    def close(self) -> None:
        """The server is ending."""

    def tidy(self) -> None:
        """Called every few minutes, for what the store does not clean up by itself."""

    def state(self) -> dict[str, Any]:
        """What it has learnt, as arguments for one that takes its place in another process."""
        return {}

    def advice(self) -> tuple[str, str] | None:
        """What is wrong with the store's set-up, and the fix."""
        return None

    @abstractmethod
    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes = b""
    ) -> dict[bytes, float]:
        """The keys that exist, with their ages if there is a limit.

        It may stop after a row that lacks one of its first `essential`. It may also stop after
        `search_seconds`, and is then asked for the rest.
        """

    @abstractmethod
    def renew(self, rows: list[list[ChunkRef]]) -> set[bytes]:
        """Count these positions as used, one after the other. Gives the keys that have gone."""

    @abstractmethod
    def erase(self, tenant: bytes) -> int:
        """Delete all of this tenant's entries. Gives how many."""

    @abstractmethod
    def expire(self, seconds: float) -> None:
        """Delete the entries that will be too old in so many seconds, unless the store will."""
