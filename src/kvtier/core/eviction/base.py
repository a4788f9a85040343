"""What an eviction policy is asked, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from kvtier.protocol import Stop


class Visit(Struct, eq=False, gc=False):
    """One request's use of a prefix. Policies subclass it to remember more."""

    time: float


class Ranked(Struct, eq=False, gc=False):
    """What a ranking knows of a position in a prefix."""

    prefix_hash: bytes
    visit: Visit  # the latest use


Tail = TypeVar("Tail", bound=Ranked)


def any_tail(tail: Ranked) -> bool:
    return True


class Ranking(ABC, Generic[Tail]):
    """Orders the tails of one tier: its positions that have no child there.

    `tail.visit` may change without notice while it is ranked.
    """

    @abstractmethod
    def add(self, tail: Tail) -> None:
        """It must not be ranked already."""

    @abstractmethod
    def discard(self, tail: Tail) -> None: ...

    @abstractmethod
    def worst(self, now: float, evictable: Callable[[Tail], bool] = any_tail) -> Tail | None:
        """The tail to evict next, which stays ranked. None only if no tail is evictable."""

    def prefers(self, visit: Visit, tail: Tail, now: float) -> bool:
        """Whether a chunk of this visit is worth the tail's place."""
        return visit.time >= tail.visit.time

    @abstractmethod
    def __iter__(self) -> Iterator[Tail]: ...

    @abstractmethod
    def part(self) -> "Ranking[Tail]":
        """An empty ranking in the same order, for some of the tails. It is cheap to make."""


class Policy(ABC):
    """Watches the traffic once for all tiers, and gives each tier a ranking."""

    @abstractmethod
    def ranking(self, capacity: int) -> Ranking[Any]:
        """A ranking for a tier of `capacity` bytes."""

    def resize(self, ranking: Ranking[Any], capacity: int) -> None:  # noqa: B027
        """The tier of one of its rankings has another size from now on."""

    def visit(self, keys: Sequence[bytes], chunk_bytes: int, now: float) -> Visit:
        """A request arrived for these positions of `chunk_bytes` each, cached or not."""
        return Visit(now)

    def end(self, visit: Visit, output_tokens: int, stop: Stop, now: float) -> None:  # noqa: B027
        """The request of this visit has ended."""

    def worth(self, visit: Visit, now: float) -> float:
        """How likely it is, from 0 to 1, that the chunks of this visit are used again."""
        return 0.5

    def expected(self, now: float) -> Iterator[bytes]:
        """The last keys of chains that are likely to be asked for soon.

        Each is weighed against RAM as it is then, so read one in before taking the next.
        """
        return iter(())
