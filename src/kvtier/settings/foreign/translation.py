"""Applies the table to the names that a user has brought."""

import difflib
import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.settings import sources
from kvtier.settings.files import read_text
from kvtier.settings.foreign import server_flags, table
from kvtier.settings.foreign.draft import Draft
from kvtier.settings.foreign.rules import Becomes, Holds, NoEffect, Refused, Table
from kvtier.settings.foreign.tiers import add_tiers
from kvtier.settings.foreign.topology import Topology
from kvtier.settings.given import Given, as_flag, canonical
from kvtier.settings.sizes import exact_size, parse_size
from kvtier.settings.values import parse_switch

_NOTHING = ("", "none", "null", "[]", "{}")
_OFF = (*_NOTHING, "false", "no", "off", "0")
_NUMBER = re.compile(r"(?i)([0-9]+\.?[0-9]*|\.[0-9]+)(e\+?[0-9]{1,2})?")


class Translation:
    def __init__(self, draft: Draft, topology: Topology | None) -> None:
        self._draft = draft
        self._topology = topology

    def take(self, place: Table, given: Given) -> None:
        find = server_flags.rule_of if place is table.LMCACHE_SERVER else place.find
        try:
            match find(given.name):
                case Becomes() as rule if not _is_one_of(_NOTHING, given.value):
                    self._put(given._replace(name=rule.target), rule)
                case Holds() as rule if not _is_one_of(_NOTHING, given.value):
                    self._open(given, rule)
                case Refused() as rule if not _is_one_of((*_OFF, rule.harmless), given.value):
                    self._draft.refusals.append((given.origin, rule))
                case Refused():
                    self._draft.no_effect(given.origin, "it asks for nothing that kvtier lacks")
                case NoEffect() as rule:
                    self._draft.no_effect(given.origin, rule.why)
                case None:
                    self._unknown(place, given)
        except UserError as error:
            raise UserError(f"{printable(given.origin)}: {error}") from None

    def _put(self, given: Given, rule: Becomes) -> None:
        value = rule.value or given.value
        if rule.unit in ("GiB", "GB", "bytes"):
            value = self._for_the_node(given, _bytes(value, rule.unit), rule.each)
        elif rule.unit == "list" and isinstance(value, str):
            value = [
                each.strip().removeprefix("file://") for each in value.split(",") if each.strip()
            ]
        elif rule.unit == "opposite":
            value = not parse_switch(value)
        elif rule.unit == "file":
            value = read_text(str(value)).strip()
        elif given.name in ("instance_id", "http_token"):  # YAML makes numbers of some
            value = str(value)
        if given.name in ("ram", "remote_lend") and not value:
            self._draft.no_effect(given.origin, f"0 leaves `{given.name}` at its default")
        else:
            self._draft.put(given._replace(value=value))

    def _for_the_node(self, given: Given, size: int, each: str) -> int:
        if not each or not size:
            return size
        count = self._topology.on_node(each) if self._topology else 1
        total = round(size * count)
        counted = f"{count:g} on this node" if self._topology else "no engine's command to count by"
        self._draft.note(
            f"{given.origin} is {exact_size(size)} for each {each}: "
            f"with {counted}, that makes {exact_size(total)}"
        )
        return total

    def _open(self, given: Given, rule: Holds) -> None:
        if rule.what == "a choice":
            origin = f"{str(given.value)[:40]!r} as {given.origin}"
            self.take(rule.table, given._replace(name=canonical(given.value), origin=origin))
        elif rule.what == "keys":
            for key in _keys_in(given, given.value):
                is_client = key.name.startswith("lmcache.mp.")
                self.take(table.LMCACHE_CLIENT if is_client else rule.table, key)
        elif rule.what == "flags":
            for flag in _flags_in(given):
                self.take(rule.table, flag)
        else:
            listed = _from_json(given.value)
            tiers = listed if isinstance(listed, list) else [listed]
            add_tiers(
                self._draft,
                given.origin,
                [_keys_in(given, tier) for tier in tiers],
                lambda draft, key: Translation(draft, self._topology).take(rule.table, key),
            )

    def _unknown(self, place: Table, given: Given) -> None:
        nearest = difflib.get_close_matches(given.name[:80], place.names, n=1, cutoff=0.8)
        guess = f". Did you mean {nearest[0]}?" if nearest else ""
        self._draft.no_effect(given.origin, f"kvtier does not know that name{guess}")


def _is_one_of(words: Sequence[str], value: Any) -> bool:
    return str(value).strip().lower() in words


def _bytes(value: Any, unit: str) -> int:
    """A bare number is in the unit of its name."""
    text = str(value).strip()
    if _NUMBER.fullmatch(text):
        text = f"{float(text):.12f}{'B' if unit == 'bytes' else unit}"
    elif re.fullmatch(r"[0-9]+[KMGT]", text):  # vLLM's capitals are binary
        text += "iB"
    return parse_size(text)


def _from_json(value: Any) -> Any:
    """A flag or a variable has it as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"it is not JSON ({error}). Put it in single quotes") from None


def _keys_in(given: Given, value: Any) -> list[Given]:
    keys = _from_json(value)
    if not isinstance(keys, dict):
        raise UserError('it must be an object, like {"name": "value"}')
    return sources.named(keys, f"{{}} of {given.origin}", given.source)


def _flags_in(given: Given) -> list[Given]:
    try:
        words = shlex.split(str(given.value))
    except ValueError as error:
        raise UserError(str(error)) from None
    flags: dict[str, Any] = {}
    while words:
        server_flags.add_flag(words, flags)
    return [
        Given(name, value, f"{as_flag(name)} of {given.origin}", given.source)
        for name, value in flags.items()
    ]
