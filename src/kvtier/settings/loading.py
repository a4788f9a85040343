"""Merges the sources into one checked `Settings`."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from kvtier.errors import UserError
from kvtier.settings import sources
from kvtier.settings.fields import FIELD_TYPES, LIVE_FIELDS, Settings
from kvtier.settings.foreign import places
from kvtier.settings.foreign.assembly import assemble
from kvtier.settings.foreign.draft import Draft, conflict
from kvtier.settings.foreign.topology import Topology
from kvtier.settings.given import Given, Source, as_flag, canonical
from kvtier.settings.paths import parse_path
from kvtier.settings.remote import check_remote
from kvtier.settings.values import convert

log = logging.getLogger(__name__)

_SOCKET_PATH_LIMIT = 107


class SetUp(NamedTuple):
    settings: Settings
    origins: dict[str, str]  # of each setting that was given
    notes: list[str]  # what became of other caches' names

    def log(self) -> Settings:
        for note in self.notes:
            log.warning("%s", note)
        return self.settings


def set_up(
    flags: Mapping[str, Any] = {},
    keys: Mapping[str, Any] = {},
    environ: Mapping[str, str] = os.environ,
    topology: Topology | None = None,
) -> SetUp:
    """Of a command's flags and a connector's keys. `topology` is the engine's, if there is one."""
    found = _read(flags, keys, environ, topology)
    _check(found.settings, found.origins)
    return found


def load_settings(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    return set_up(keys=given, environ=environ).log()


def read_settings(flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    """For a command that only asks a server. It does not see all of that server's flags."""
    return _read(flags, {}, places.without_lmcache(environ), None).settings


def change_settings(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Those of a running server. `none` takes a setting back to its default."""
    values = {}
    for given in sources.named(changes, "the change", Source.FLAG):
        if given.name in FIELD_TYPES and given.name not in LIVE_FIELDS:
            raise UserError(f"{given.name} needs a restart. These do not: {', '.join(LIVE_FIELDS)}")
        values[given.name] = convert(given, settings.disk)
    changed = msgspec.structs.replace(settings, **values)
    _check(changed, {})
    return changed


def _read(
    flags: Mapping[str, Any],
    keys: Mapping[str, Any],
    environ: Mapping[str, str],
    topology: Topology | None,
) -> SetUp:
    given = list(sources.from_environment(environ))
    given += [Given(canonical(f), value, as_flag(f), Source.FLAG) for f, value in flags.items()]
    given += sources.named(keys, "the key {}", Source.KEY)
    draft = Draft()
    ours = places.translate(given, environ, topology, draft)
    files = [each.value for each in ours if each.name == "config" and each.value]
    ours = [each for each in ours if each.name != "config"]
    if files:
        in_file = sources.from_file(path := parse_path(str(files[-1])))
        if not in_file:
            draft.note(f"{path!r} has no settings")
        ours += in_file
    return _merge(ours + assemble(draft, ours), draft.notes)


def _merge(given: list[Given], notes: list[str]) -> SetUp:
    values: dict[str, Any] = {}
    winners: dict[str, Given] = {}
    # The disks go first, because their size may be a percentage.
    for each in sorted(given, key=lambda each: (each.name != "disk", -each.source)):
        winner, disks = winners.setdefault(each.name, each), values.get("disk", ())
        if winner is each:
            values[each.name] = convert(each, disks)
        elif winner.source.is_ours and each.source.is_ours:
            convert(each, disks)  # a mistake is reported even where it is overridden
        elif not _agrees(each, values[each.name], disks):
            notes.append(conflict(each.name, winner.origin, each.origin))
    if len(os.fsencode(values.get("socket") or "")) > _SOCKET_PATH_LIMIT:
        raise UserError(f"The socket path is over {_SOCKET_PATH_LIMIT} bytes: choose a shorter one")
    return SetUp(Settings(**values), {name: each.origin for name, each in winners.items()}, notes)


def _agrees(given: Given, value: Any, disks: Sequence[str]) -> bool:
    try:
        return bool(convert(given, disks) == value)
    except UserError:
        return False


def _check(settings: Settings, origins: Mapping[str, str]) -> None:
    for name in ("disk_size", "disk_write_budget", "disk_bandwidth", "disk_quota"):
        if getattr(settings, name) and not settings.disk:
            raise UserError(f"{name} is set but disk is not: name a directory with --disk DIR")
    if len(set(map(os.path.realpath, settings.disk))) < len(settings.disk):
        raise UserError("The same directory is given twice as disk: name each once")
    try:
        check_remote(settings)
    except UserError as error:
        named = [origin for name, origin in origins.items() if name.startswith("remote")]
        raise UserError(f"{error} (see {' and '.join(named)})") from None
