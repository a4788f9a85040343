"""The ranks of one scheduler. Each has the same tree, and the first decides for all."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")


class Ranks:
    """Every rank must make the same calls in the same order."""

    def __init__(self, group: Any) -> None:
        self.count = distributed.get_world_size(group)
        self.number = distributed.get_rank(group)
        self.is_first = self.number == 0
        self._group = group

    def from_first(self, decide: Callable[[], T]) -> T:
        """Only the first rank calls `decide`."""
        box: list[Any] = [decide() if self.is_first else None]
        if self.count > 1:
            distributed.broadcast_object_list(box, group=self._group, group_src=0)
        decision: T = box[0]
        return decision

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=self._group)
        return values
