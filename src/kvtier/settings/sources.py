"""The places that settings come from: KVTIER_* variables and a TOML file."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvtier.errors import UserError
from kvtier.settings.display import suggest
from kvtier.settings.fields import FIELD_TYPES, LIST_FIELDS, SIZE_FIELDS, Settings

ENV_PREFIX = "KVTIER_"
_FILE_LIMIT = 1 << 20
# Kubernetes sets these for a Service named kvtier.
_SERVICE_LINK = re.compile(r"KVTIER_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)")


def from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    known = {ENV_PREFIX + name.upper(): name for name in (*FIELD_TYPES, "config")}
    values: dict[str, Any] = {}
    for variable, value in environ.items():
        if not variable.startswith(ENV_PREFIX) or not value:
            continue
        if variable in known:
            name = known[variable]
            values[name] = _split_paths(value) if name in LIST_FIELDS else value
        elif not (_SERVICE_LINK.fullmatch(variable) or value.startswith("tcp://")):
            raise UserError(
                f"Unknown variable {variable}: did you mean {suggest(variable, known)}?"
            )
    return values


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


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(_FILE_LIMIT + 1)
        if len(raw) > _FILE_LIMIT:
            raise UserError("it is larger than 1 MiB")
        text = raw.decode(json.detect_encoding(raw))
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise UserError(f"Cannot read the settings file {str(path)!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{str(path)!r} is not valid TOML: {error}. "
            'Save it as UTF-8, with lines like ram = "50GB".'
        ) from None
    return {canonical(key): value for key, value in table.items()}


def canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _split_paths(text: str) -> list[str]:
    """As in PATH, except that a backslash keeps a colon."""
    return [path.replace(r"\:", ":") for path in re.split(r"(?<!\\):", text)]
