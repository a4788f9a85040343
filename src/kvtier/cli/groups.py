"""Lets one parameter of a command stand for several flags, which typer does not offer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class FlagGroup(NamedTuple):
    flags: list[inspect.Parameter]
    build: Callable[..., Any]  # makes the argument from the flags' values, given by name


def group_of(build: Callable[..., Any]) -> FlagGroup:
    """A flag for each parameter of a function, or for each field of a dataclass."""
    return FlagGroup(list(inspect.signature(build).parameters.values()), build)


def with_groups(command: Callable[..., None], /, **groups: FlagGroup) -> Callable[..., None]:
    """The command as typer is to see it. Each parameter that is a dataclass is a group too."""
    flags = []
    for name, parameter in inspect.signature(command).parameters.items():
        kind: Callable[..., Any] = parameter.annotation
        if dataclasses.is_dataclass(parameter.annotation):
            groups.setdefault(name, group_of(kind))
        flags += groups[name].flags if name in groups else [parameter]

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group.build(**{flag.name: values.pop(flag.name) for flag in group.flags})
        command(**values)

    by_name = [flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for flag in flags]
    call.__signature__ = inspect.Signature(by_name)  # type: ignore[attr-defined]
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call
