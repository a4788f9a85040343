"""What may become of another cache's name."""

from fnmatch import fnmatchcase
from typing import Literal, NamedTuple


class Becomes(NamedTuple):
    target: str  # a setting, or a part of one, like `remote.password`
    unit: Literal["", "GiB", "GB", "bytes", "list", "opposite", "file"] = ""
    each: Literal["", "rank", "engine"] = ""
    value: str = ""  # in place of what was given


class NoEffect(NamedTuple):
    why: str


class Refused(NamedTuple):
    instead: str
    unless: str = ""  # a setting of ours that takes its place
    harmless: str = ""  # a value that asks for nothing, as false and null do


class Holds(NamedTuple):
    """Its value has names of its own."""

    what: Literal["keys", "tiers", "flags", "a choice"]
    table: "Table"


Rule = Becomes | NoEffect | Refused | Holds


class Table(NamedTuple):
    title: str
    rules: dict[str, Rule]  # by names with spaces between them. A * stands for any text

    @property
    def names(self) -> list[str]:
        return " ".join(self.rules).split()

    def find(self, name: str) -> Rule | None:
        """The first that matches."""
        for patterns, rule in self.rules.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                return rule
        return None
