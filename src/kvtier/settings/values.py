"""Turns a value as it was typed into that of a setting."""

from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

import msgspec

from kvtier.errors import UserError
from kvtier.settings.display import suggest
from kvtier.settings.durations import parse_duration
from kvtier.settings.fields import (
    FIELD_TYPES,
    LIST_FIELDS,
    LIVE_FIELDS,
    QUOTA_FIELDS,
    SIZE_FIELDS,
    SWITCH_FIELDS,
    TIME_FIELDS,
)
from kvtier.settings.given import Given
from kvtier.settings.paths import parse_directory, parse_path
from kvtier.settings.quotas import parse_quotas
from kvtier.settings.shares import parse_share
from kvtier.settings.sizes import parse_rate, parse_size

_RATE_SECONDS = {"disk_bandwidth": 1, "disk_write_budget": 86_400}
_SWITCH = dict.fromkeys(("true", "yes", "y", "on", "1"), True)
_SWITCH |= dict.fromkeys(("false", "no", "n", "off", "0"), False)


def convert(given: Given, disks: Sequence[str] = ()) -> Any:
    """`disks` are what a percentage for disk_size is of."""
    name = given.name
    if name not in FIELD_TYPES:
        nearest = suggest(name[:80], FIELD_TYPES)
        raise UserError(
            f"Unknown setting {name[:80]!r} ({given.origin}): did you mean {nearest!r}?"
        )
    try:
        value = msgspec.convert(_parse(name, given.value, disks), FIELD_TYPES[name], strict=False)
        msgspec.json.encode(value)  # status and logs could not show it otherwise
    except UnicodeError:
        raise UserError(f"Bad {name} ({given.origin}): it is not UTF-8") from None
    except (UserError, msgspec.ValidationError) as error:
        purpose = FIELD_TYPES[name].__metadata__[-1].description
        raise UserError(f"Bad {name} ({given.origin}): {error}. ({purpose})") from None
    return value


def parse_switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCH:
        raise UserError(f"{word[:40]!r} is neither true nor false")
    return _SWITCH[word]


def _parse(name: str, value: Any, disks: Sequence[str]) -> Any:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if name in (*LIVE_FIELDS, "max_age") and [str(i).strip().lower() for i in items] == ["none"]:
        return () if name in LIST_FIELDS else None
    if name in QUOTA_FIELDS:
        return _quotas(value, items)
    if name == "disk":
        return [parse_directory(item) if item and isinstance(item, str) else item for item in items]
    if name in SIZE_FIELDS and value is not None:
        return _size(name, str(value), disks)
    return _text(name, value) if isinstance(value, str) and value else value


def _quotas(value: Any, items: list[Any]) -> list[str]:
    if isinstance(value, dict):  # a table, in TOML or JSON
        items = [f"{name}={size}" for name, size in value.items()]
    texts = [str(item) for item in items]
    parse_quotas(texts)
    return texts


def _size(name: str, text: str, disks: Sequence[str]) -> int:
    if "%" in text:
        return parse_share(name, text, disks)
    return parse_rate(text, _RATE_SECONDS[name]) if name in _RATE_SECONDS else parse_size(text)


def _text(name: str, text: str) -> Any:
    if name in ("socket", "record"):
        return parse_path(text)
    if name in SWITCH_FIELDS and text.lower() != "null":
        return parse_switch(text)
    if name in TIME_FIELDS and text.strip()[-1:].isalpha():
        return parse_duration(text)
    if _is_choice(FIELD_TYPES[name]):
        return text.strip().lower()
    # These name data or callers, so even a space in them counts.
    return text if name in ("weights_id", "http_token", "instance_id") else text.strip()


def _is_choice(kind: Any) -> bool:
    """Whether it is a Literal, however it is wrapped. Their values are all in lower case."""
    return get_origin(kind) is Literal or any(map(_is_choice, get_args(kind)))
