"""Eviction policies, by the name that users give."""

from collections.abc import Callable

from kvtier.cache.eviction.base import Policy
from kvtier.cache.eviction.lru import Lru

POLICIES: dict[str, Callable[[], Policy]] = {"lru": Lru, "reuse": Lru}
