"""Other caches are sized for each rank or each engine, and kvtier for the node."""

from typing import NamedTuple


class Topology(NamedTuple):
    ranks: int = 1  # of one engine, on all its machines
    engines: float = 1  # on this node: its data-parallel replicas, or its part of one

    def on_node(self, each: str) -> float:
        """How many ranks, or how many engines."""
        return self.engines * self.ranks if each == "rank" else self.engines
