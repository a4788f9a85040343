"""Finds other caches' names among flags, keys and variables, and in LMCache's file."""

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
_MOONCAKE_FILE = "MOONCAKE_CONFIG_PATH"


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
    # In vLLM, a size for each rank wins over that for the engine.
    for place, each in sorted(foreign, key=lambda found: found[1].name.endswith("per_rank")):
        if place is not table.LMCACHE:
            to.take(place, each)
    return ours


def is_foreign_key(key: str, value: Any) -> bool:
    return _place_of(Given(canonical(key), value, key, Source.KEY)) is not None


def without_lmcache(environ: Mapping[str, str]) -> dict[str, str]:
    return _without((_LMCACHE,), environ)


def without_foreign(environ: Mapping[str, str]) -> dict[str, str]:
    return _without((_LMCACHE, _KVBM), environ)


def is_another_cache(connector: object) -> bool:
    return str(connector).startswith(table.OTHER_CONNECTORS)


def environ_beside(connectors: Iterable[object], environ: Mapping[str, str]) -> dict[str, str]:
    """A cache that runs beside kvtier has its variables to itself."""
    owners = {"LMCache": _LMCACHE, "Dynamo": _KVBM}
    taken = tuple(owners[o] for name in connectors for o in owners if str(name).startswith(o))
    return _without(taken, environ)


def _without(prefixes: tuple[str, ...], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environ.items() if not name.startswith(prefixes)}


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
        values = _read(file.origin, file.value)
        if not values:
            draft.no_effect(file.origin, f"{file.value!r} is empty")
        in_file = sources.named(values, f"{{}} in {file.value!r}", Source.FOREIGN)
    # An empty variable takes the file's key back.
    in_file = [each for each in in_file if environ.get(_LMCACHE + each.name.upper()) != ""]
    found = {each.name: each for each in [*in_file, *variables.values(), *keys]}
    yield from found.values()
    is_mooncake = "remote_url" in found and str(found["remote_url"].value).startswith("mooncake")
    if is_mooncake and (path := environ.get(_MOONCAKE_FILE)):
        yield Given("extra_config", _read(_MOONCAKE_FILE, path), _MOONCAKE_FILE, Source.FOREIGN)


def _read(variable: str, path: str) -> dict[Any, Any]:
    try:
        return read_yaml(path)
    except UserError as error:
        raise UserError(f"{variable}: {error} (unset it if it is only left over)") from None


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
