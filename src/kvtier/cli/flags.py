"""Gives a command one flag for each field of `Settings`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer

from kvtier.cli.groups import FlagGroup, with_groups
from kvtier.settings import FIELD_TYPES, SIZE_FIELDS, Settings, load_settings
from kvtier.settings.fields import LIST_FIELDS
from kvtier.settings.migration import LMCACHE_FLAGS

CONNECTOR_ONLY = ("autostart", "start_timeout", "weights_id", "copy_path", "prefill_speed")


def with_settings(
    without: tuple[str, ...] = (),
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command gets the flags as its `settings` argument."""
    flags = [_flag(field) for field in msgspec.structs.fields(Settings)]
    flags = [flag for flag in flags if flag.name not in without]
    flags.append(_option("config", str, help="TOML file of settings.", metavar="FILE"))
    flags += [_option(name, str, hidden=True) for name in LMCACHE_FLAGS]
    return functools.partial(with_groups, settings=FlagGroup(flags, _load))


def _load(**given: Any) -> Settings:
    return load_settings({name: value for name, value in given.items() if value not in (None, [])})


def _flag(field: msgspec.structs.FieldInfo) -> inspect.Parameter:
    text = FIELD_TYPES[field.name].__metadata__[-1].description
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    if field.name in ("disk_direct", "write_back", "autostart"):
        return _option(field.name, bool, help=text)
    metavar = "SIZE" if field.name in SIZE_FIELDS else field.name.rpartition("_")[2].upper()
    return _option(
        field.name, list[str] if field.name in LIST_FIELDS else str, help=text, metavar=metavar
    )


def _option(name: str, kind: Any, **details: Any) -> inspect.Parameter:
    flag = name.replace("_", "-")
    spelling = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
    annotation = Annotated[kind | None, typer.Option(spelling, show_default=False, **details)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
