"""Finds other caches' names among flags, keys and variables, and in LMCache's file."""

import itertools
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

from kvtier.errors import UserError
from kvtier.settings import sources
from kvtier.settings.fields import FIELD_TYPES
from kvtier.settings.files import read_yaml
from kvtier.settings.foreign import server_flags, table
from kvtier.settings.foreign.draft import Draft
from kvtier.settings.foreign.rules import Table
from kvtier.settings.foreign.topology import Topology
from kvtier.settings.foreign.translation import Translation
from kvtier.settings.given import Given, Source, as_flag, canonical
from kvtier.settings.paths import unquoted

_LMCACHE, _KVBM = "LMCACHE_", "DYN_KVBM_"


def translate(
    given: Iterable[Given], environ: Mapping[str, str], topology: Topology | None, draft: Draft
) -> list[Given]:
    """Returns those that are in kvtier's own names, or in nobody's."""
    ours = []
    foreign: list[tuple[Table, Given]] = []
    for each in given:
        if found := _place_of(each):
            foreign.append(found)
        else:
            ours.append(each)
    in_process = [each for place, each in foreign if place is table.LMCACHE]
    to = Translation(draft, topology)
    for each in _kvbm(environ):
        to.take(table.KVBM, each)
    for each in _lmcache(draft, environ, in_process):
        to.take(table.LMCACHE, each)
    for place, each in foreign:
        if place is not table.LMCACHE:
            to.take(place, each)
    return ours


def is_foreign_key(key: str, value: Any) -> bool:
    return _place_of(Given(canonical(key), value, key, Source.KEY)) is not None


def without_lmcache(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environ.items() if not name.startswith(_LMCACHE)}


def without_foreign(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environ.items() if not name.startswith((_LMCACHE, _KVBM))}


def environ_beside(connectors: Iterable[Any], environ: Mapping[str, str]) -> Mapping[str, str]:
    """Where LMCache itself runs beside kvtier, its variables are its own."""
    is_beside = any(str(name).startswith("LMCache") for name in connectors)
    return without_lmcache(environ) if is_beside else environ


def _place_of(given: Given) -> tuple[Table, Given] | None:
    name = given.name
    if given.source is Source.VARIABLE:
        return None
    if name in FIELD_TYPES:
        value = canonical(given.value)
        if name == "eviction_policy" and value != "lru" and table.POLICIES.find(value):
            return table.LMCACHE_SERVER, given._replace(source=Source.FOREIGN)
        return None
    if given.source is Source.FLAG and server_flags.rule_of(name):
        return table.LMCACHE_SERVER, given._replace(source=Source.LMCACHE_FLAG)
    if name in server_flags.ALSO_KEYS:
        return table.LMCACHE_SERVER, given._replace(source=Source.LMCACHE_KEY)
    if name.startswith("lmcache.mp."):
        return table.LMCACHE_CLIENT, given._replace(source=Source.LMCACHE_KEY)
    given = given._replace(source=Source.FOREIGN)
    if name.startswith("lmcache."):
        return table.LMCACHE, given._replace(name=name.removeprefix("lmcache."))
    if table.VLLM_FLAGS.find(name):  # they travel to the connector as keys
        return table.VLLM_FLAGS, given._replace(origin=as_flag(name))
    return (table.VLLM_KEYS, given) if table.VLLM_KEYS.find(name) else None


def _lmcache(draft: Draft, environ: Mapping[str, str], keys: list[Given]) -> Iterable[Given]:
    """As in LMCache, a variable replaces the file's key, and the connector's key replaces both."""
    variables = _variables(_LMCACHE, environ)
    in_file = []
    if file := variables.pop("config_file", None):
        try:
            values = read_yaml(file.value)
        except UserError as error:
            raise UserError(f"{file.origin}: {error}") from None
        if not values:
            draft.no_effect(file.origin, f"{file.value!r} is empty")
        in_file = sources.named(values, f"{{}} in {file.value!r}", Source.FOREIGN)
    return {each.name: each for each in itertools.chain(in_file, variables.values(), keys)}.values()


def _kvbm(environ: Mapping[str, str]) -> Iterable[Given]:
    variables = _variables(_KVBM, environ)
    if size := variables.get("disk_cache_gb"):
        default = size._replace(name="disk_cache_dir", value=tempfile.gettempdir())
        variables.setdefault(default.name, default)
    return variables.values()


def _variables(prefix: str, environ: Mapping[str, str]) -> dict[str, Given]:
    found = (
        Given(canonical(name.removeprefix(prefix)), unquoted(text), name, Source.FOREIGN)
        for name, text in sources.variables_with(prefix, environ).items()
    )
    return {each.name: each for each in found}
