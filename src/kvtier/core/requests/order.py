"""The order in which prefetches and transfers are served."""

import bisect
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar


class Urgency(IntEnum):
    LOADING = auto()
    WAITING = auto()
    EXPECTED = auto()  # no request has come for it yet
    STORING = auto()


class Order(NamedTuple):
    urgency: Urgency
    priority: int  # the engine's: lower goes first
    turn: int  # engines take turns, so that one's long queue holds no other up
    serial: int  # no two have the same


class Ordered(Protocol):
    order: Order


Item = TypeVar("Item", bound=Ordered)


class OrderedSet(Generic[Item]):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self._orders: list[Order] = []

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def count_before(self, order: Order) -> int:
        return bisect.bisect_left(self._orders, order)

    def set(self, item: Item, present: bool) -> None:
        at = self.count_before(item.order)
        was_present = at < len(self.items) and self.items[at] is item
        if present and not was_present:
            self.items.insert(at, item)
            self._orders.insert(at, item.order)
        elif was_present and not present:
            del self.items[at], self._orders[at]

    def add(self, item: Item) -> None:
        self.set(item, True)

    def discard(self, item: Item) -> None:
        self.set(item, False)
