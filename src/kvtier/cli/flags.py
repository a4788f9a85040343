"""Gives a command one flag for each field of `Settings`, and those of `lmcache server`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer
from typer.core import TyperCommand

from kvtier.cli.groups import FlagGroup, with_groups
from kvtier.settings import FIELD_TYPES, SIZE_FIELDS, Settings
from kvtier.settings.fields import LIST_FIELDS, SWITCH_FIELDS
from kvtier.settings.foreign.server_flags import ALSO_KEYS, add_flag, rule_of
from kvtier.settings.given import canonical

Flags = dict[str, Any]  # those that were given, by name
_FOREIGN = "flags of lmcache server"


class SettingsCommand(TyperCommand):
    """Takes LMCache's hundred flags out first, as typer would be slow to build them all."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {flag: each for each in self.params for flag in (*each.opts, *each.secondary_opts)}
        ours, words = [], list(args)
        ctx.meta[_FOREIGN] = {}
        while words and words[0].startswith("--") and words[0] != "--":
            flag, equals, _ = words[0].partition("=")
            if flag not in known and rule_of(canonical(flag[2:])):
                add_flag(words, ctx.meta[_FOREIGN])
                continue
            ours.append(words.pop(0))
            if words and not equals and not getattr(known.get(flag), "is_flag", True):
                ours.append(words.pop(0))
        return super().parse_args(ctx, ours + words)


def with_settings(
    without: tuple[str, ...] = (),
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The command gets them as its `flags` argument. It must be a `SettingsCommand`."""
    flags = [_flag(field) for field in msgspec.structs.fields(Settings)]
    flags = [flag for flag in flags if flag.name not in without]
    flags.append(_option("config", str, help="TOML file of settings.", metavar="FILE"))
    flags += [_option(name, str, hidden=True) for name in ALSO_KEYS]
    flags.append(
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    )
    return functools.partial(with_groups, flags=FlagGroup(flags, _given))


def _given(context: typer.Context, **values: Any) -> Flags:
    foreign: Flags = context.meta[_FOREIGN]
    return foreign | {name: value for name, value in values.items() if value not in (None, [])}


def _flag(field: msgspec.structs.FieldInfo) -> inspect.Parameter:
    text = FIELD_TYPES[field.name].__metadata__[-1].description
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    if field.name in SWITCH_FIELDS:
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
