"""A value as the user gave it, and where."""

import enum
from typing import Any, NamedTuple


class Source(enum.IntEnum):
    """A later one wins."""

    FOREIGN = enum.auto()
    FILE = enum.auto()
    VARIABLE = enum.auto()
    LMCACHE_FLAG = enum.auto()
    FLAG = enum.auto()
    LMCACHE_KEY = enum.auto()
    KEY = enum.auto()

    @property
    def is_ours(self) -> bool:
        return self in (Source.FILE, Source.VARIABLE, Source.FLAG, Source.KEY)


class Given(NamedTuple):
    name: str
    value: Any
    origin: str  # for messages, like `--ram` or `KVTIER_RAM`
    source: Source


def canonical(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
