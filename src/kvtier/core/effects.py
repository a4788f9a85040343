"""All that the cache can do to the world."""

from typing import Protocol

from kvtier.core.tiers.ops import Op
from kvtier.protocol import Close, Lookup, Message


class Effects(Protocol):
    def send(self, peer: int, message: Message) -> None:
        """Nothing happens if the peer has gone."""

    def submit(self, op: Op) -> None:
        """Start the operation. It comes back through `Cache.finish`."""

    def move(self, source: int, target: int, size: int) -> None:
        """Move bytes within the pool, at once."""

    def zero(self, offset: int, size: int) -> None:
        """Overwrite bytes of the pool, at once."""

    def record(self, arrived: float, lookup: Lookup, close: Close, chunk_tokens: int) -> None:
        """Note a finished request in the trace."""
