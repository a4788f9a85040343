"""Eviction policies, by the name that users give."""

from collections.abc import Callable

from kvtier.core.eviction.base import Policy
from kvtier.core.eviction.lru import Lru
from kvtier.core.eviction.reuse import Reuse

POLICIES: dict[str, Callable[[], Policy]] = {"reuse": Reuse, "lru": Lru}
