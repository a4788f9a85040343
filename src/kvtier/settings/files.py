"""The TOML and YAML files that users write."""

import json
import os
import re
import tomllib
from typing import Any

import msgspec

from kvtier.errors import UserError

_LIMIT = 1 << 20


def read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(_LIMIT + 1)
        if len(raw) > _LIMIT:
            raise UserError(f"{path!r} is larger than 1 MiB: name a file of settings")
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path!r}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"Cannot read {path!r}: {error}. Save it as UTF-8.") from None


def read_toml(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        advice = 'Write lines like ram = "50GB".'
        if path.lower().endswith((".yaml", ".yml")):
            advice = "Name LMCache's file in LMCACHE_CONFIG_FILE, and an engine's in its command."
        raise _invalid(path, text, f"TOML: {error}", advice) from None


def read_yaml(path: str) -> dict[Any, Any]:
    text = read_text(path)
    try:
        return msgspec.yaml.decode(text, type=dict[Any, Any] | None) or {}
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        advice = "Write lines like `name: value`, with a space after the colon and no tabs."
        raise _invalid(path, text, f"YAML: {problem}", advice) from None


def _invalid(path: str, text: str, problem: str, advice: str) -> UserError:
    if "\N{NO-BREAK SPACE}" in text:  # nobody would see them
        advice = "It has no-break spaces, as from a web page: replace them with plain ones."
    return UserError(f"{path!r} is not valid {problem}. {advice}")
