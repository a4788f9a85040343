"""Eviction policies, by the name that users give."""

from collections.abc import Callable

from kvtier.cache.eviction.base import Policy
from kvtier.cache.eviction.lru import Lru
from kvtier.cache.eviction.reuse import Reuse

POLICIES: dict[str, Callable[[], Policy]] = {"reuse": Reuse, "lru": Lru}
