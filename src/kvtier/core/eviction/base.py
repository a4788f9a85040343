"""What an eviction policy is asked, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from kvtier.core.chunk import Chunk, Visit


class Ranking(ABC):
    """Orders the tails of one tier: its chunks that have no child there.

    `chunk.visit` changes without notice while a chunk is a tail.
    """

    @abstractmethod
    def add(self, tail: Chunk) -> None: ...

    @abstractmethod
    def discard(self, tail: Chunk) -> None: ...

    @abstractmethod
    def worst(self, now: float, evictable: Callable[[Chunk], bool]) -> Chunk | None:
        """The tail to evict next, which stays ranked. None only if no tail is evictable."""

    @abstractmethod
    def __iter__(self) -> Iterator[Chunk]: ...


class Policy(ABC):
    """Watches the traffic once for all tiers, and gives each tier a ranking."""

    @abstractmethod
    def ranking(self, capacity: int) -> Ranking:
        """A ranking for a tier of `capacity` bytes."""

    def visit(self, keys: Sequence[bytes], chunk_bytes: int, now: float) -> Visit:
        """A request arrived for this chain of chunks, cached or not."""
        return Visit(now)

    def worth(self, visit: Visit, now: float) -> float:
        """How likely it is, from 0 to 1, that the chunks of this visit are used again."""
        return 0.5

    def expected(self, now: float) -> Sequence[bytes]:
        """The last keys of chains that are likely to be asked for soon, each named once."""
        return ()
