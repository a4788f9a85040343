"""Reads what a command is given. A slip must neither clear other data nor leave a tenant's."""

from typing import Any
from urllib.parse import parse_qsl

import msgspec

from kvtier.errors import UserError
from kvtier.settings import suggest

_NAMES = ("tier", "tenant")
_BODY = 'The body of /clear is {"tenant": "SALT"}. Name a tier as in /clear?tier=ram'
_LONGEST_SHOWN = 10  # a longer name may be a salt


def clear_arguments(query: str, body: bytes) -> tuple[str, str | None]:
    """The tier, and the salt if there is one."""
    pairs = parse_qsl(query, keep_blank_values=True)
    for name, _ in pairs:
        if name not in _NAMES:
            shown = f" {name!r}" if len(name) <= _LONGEST_SHOWN else ""
            nearest = "tenant" if "salt" in name else suggest(name[:40], _NAMES)
            raise UserError(f"Unknown parameter{shown}: is it {nearest!r}?")
    if "+" in query:  # base64 has them
        raise UserError("A + in a URL means a space: write %2B or %20, or put the salt in the body")
    tiers = {value for name, value in pairs if name == "tier"}
    salts = {value for name, value in pairs if name == "tenant"} | _salts_in(body)
    if len(tiers) > 1:
        raise UserError("Name one tier. Without any, RAM and disk are cleared")
    if len(salts) > 1 or "" in salts:
        raise UserError("Name one tenant, by its cache_salt")
    if salts and not tiers <= {"", "all"}:
        raise UserError("A tenant is erased from every tier: leave the tier out")
    return next(iter(tiers), ""), next(iter(salts), None)


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError, msgspec.DecodeError):  # its text may show a salt
        raise UserError('The body must be a JSON object, like {"name": "value"}') from None


def _salts_in(body: bytes) -> set[str]:
    if not body:
        return set()
    try:
        fields = json_object(body)
    except UserError:
        raise UserError(_BODY) from None
    if fields.keys() != {"tenant"} or not isinstance(fields["tenant"], str):
        raise UserError(_BODY)
    return {fields["tenant"]}
