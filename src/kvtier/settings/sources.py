"""kvtier's own variables and TOML file."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from kvtier.errors import UserError
from kvtier.settings.display import suggest
from kvtier.settings.fields import FIELD_TYPES, LIST_FIELDS, SIZE_FIELDS, Settings
from kvtier.settings.files import read_toml
from kvtier.settings.given import Given, Source, canonical

ENV_PREFIX = "KVTIER_"
# Kubernetes sets such variables for each Service: KVTIER_HTTP_PORT for one named kvtier-http.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=(tcp|udp|sctp)://)")


def variables_with(prefix: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Those that the user has set."""
    return {
        name: text
        for name, text in environ.items()
        if name.startswith(prefix) and text.strip() and not _SERVICE_LINK.match(f"{name}={text}")
    }


def from_environment(environ: Mapping[str, str]) -> Iterator[Given]:
    known = {ENV_PREFIX + name.upper(): name for name in (*FIELD_TYPES, "config")}
    for variable, text in variables_with(ENV_PREFIX, environ).items():
        if variable in known:
            name = known[variable]
            value = _split_list(text) if name in LIST_FIELDS else text
            yield Given(name, value, variable, Source.VARIABLE)
        elif not text.startswith("tcp://"):
            raise UserError(
                f"Unknown variable {variable}: did you mean {suggest(variable, known)}?"
            )


def to_environment(settings: Settings) -> dict[str, str]:
    """Variables from which `load_settings` gives these settings again."""
    variables = {}
    for name, value in msgspec.structs.asdict(settings).items():
        if value in (None, ()):
            continue
        if name in LIST_FIELDS:
            text = ":".join(path.replace(":", r"\:") for path in value)
        elif name in SIZE_FIELDS:
            text = f"{value}B"
        else:
            text = str(value)
        variables[ENV_PREFIX + name.upper()] = text
    return variables


def from_file(path: str) -> list[Given]:
    return named(read_toml(path), f"{{}} in {path!r}", Source.FILE)


def named(values: Mapping[Any, Any], origin: str, source: Source) -> list[Given]:
    """`origin` has {} where a key goes."""
    found: dict[str, Given] = {}
    for key, value in values.items():
        # Without a space after its colon, YAML makes a value, such as a password, part of the key.
        name, shown = canonical(key), re.sub(r"(?s):.*", ":...", str(key))[:80]
        given = Given(name, value, origin.replace("{}", shown, 1), source)
        if name in found:
            raise UserError(f"{found[name].origin} is given again as {shown}: keep one")
        found[name] = given
    return list(found.values())


def _split_list(text: str) -> list[str]:
    """As in PATH, except that a backslash keeps a colon, and so does a URL."""
    return [item.replace(r"\:", ":") for item in re.split(r"(?<!\\):(?!//)", text)]
