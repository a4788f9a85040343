"""The command line of `lmcache server`."""

from typing import Any

from kvtier.errors import UserError
from kvtier.settings.foreign.rules import Becomes, Holds, Rule
from kvtier.settings.foreign.table import LMCACHE_SERVER
from kvtier.settings.given import canonical

ALSO_KEYS = ("host", "port", "l1_size_gb")  # a connector takes these too


def rule_of(name: str) -> Rule | None:
    return LMCACHE_SERVER.find(name.removeprefix("no_"))


def add_flag(words: list[str], flags: dict[str, Any]) -> None:
    """Moves the first flag from `words` to `flags`. Some have no value, and some several."""
    flag, equals, value = words.pop(0).partition("=")
    name, values = canonical(flag.removeprefix("--")), [value] if equals else []
    rule = rule_of(name)
    takes_one = isinstance(rule, Becomes | Holds)
    while words and not words[0].startswith("--") and not (takes_one and values):
        values.append(words.pop(0))
    if takes_one and not values:
        raise UserError(f"{flag} needs a value")
    if isinstance(rule, Holds) and rule.what == "tiers":
        flags.setdefault(name, []).extend(values)
    else:
        flags[name] = " ".join(values) if values else True
