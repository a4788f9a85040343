"""The set-up as kvtier understood it, and the same as a command in its own names."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from kvtier.printable import printable
from kvtier.protocol.client import is_served
from kvtier.settings import FIELD_TYPES, SIZE_FIELDS, Settings, SetUp, remote_scheme
from kvtier.settings.fields import CONNECTOR_ONLY, SWITCH_FIELDS
from kvtier.settings.given import as_flag
from kvtier.settings.sizes import exact_size
from kvtier.tools.launch import Launch
from kvtier.tools.redaction import without_secrets

_DEFAULTS = {"ram": "a quarter of available memory", "disk": "none", "remote": "none"}


def lines(found: SetUp, launch: Launch | None, serve: str = "serve") -> Iterator[str]:
    """`serve` is the command for a set-up with no engine."""
    shown = {name: _words(found.settings, name) for name in FIELD_TYPES if name in found.origins}
    defaults = _DEFAULTS | ({"disk_size": "half of the free space"} if found.settings.disk else {})
    if launch and found.settings.socket and is_served(found.settings.socket):
        defaults = {}  # the server that it joins has its own
    for name in FIELD_TYPES:
        if name in shown:
            value = shlex.join(shown[name]) or "none"
            yield _line("set", f"{name} = {value}, from {found.origins[name]}")
        elif name in defaults:
            yield _line("set", f"{name} = {defaults[name]}, by default")
    for note in found.notes:
        yield _line("note", note)
    left_out = ("autostart",) if launch else CONNECTOR_ONLY
    flags = [word for name in shown if name not in left_out for word in _flags(name, shown[name])]
    command = ["kvtier", serve, *flags]
    if launch:
        command = ["kvtier", "run", *flags, "--", *without_secrets(launch.native)[0]]
    yield _line("same", shlex.join(command))


def _line(label: str, text: str) -> str:
    return printable(f"{label:4}  {text}", keep="")


def _words(settings: Settings, name: str) -> list[str]:
    value: Any = getattr(settings, name)
    if value is None or isinstance(value, tuple):
        return list(value or ())
    if name in SIZE_FIELDS:
        return [exact_size(value)]
    if name in SWITCH_FIELDS:
        return [str(value).lower()]
    if name == "http_token":
        return ["TOKEN"]
    if name == "remote" and remote_scheme(value) != "file":
        value = re.sub(r"(?i)([?&][^=&]*(password|secret|token)[^=&]*=)[^&]*", r"\1SECRET", value)
        return [re.sub(r"://.*@", "://USER:PASSWORD@", value)]
    return [str(value).removesuffix(".0") if isinstance(value, float) else str(value)]


def _flags(name: str, words: list[str]) -> list[str]:
    if words and name in SWITCH_FIELDS:
        return [as_flag(name if words == ["true"] else f"no_{name}")]
    return [part for word in words for part in (as_flag(name), word)]
