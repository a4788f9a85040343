"""A quota is `SIZE` for every tenant, or `ID=SIZE` for one."""

import re
from collections.abc import Iterable

from kvtier.errors import UserError
from kvtier.settings.sizes import parse_size

_TENANT = re.compile("[0-9a-f]{16}|unsalted")
_NO_QUOTA = 1 << 62


def parse_quotas(texts: Iterable[str]) -> dict[str, int]:
    """Bytes by tenant. The name "" stands for every other one."""
    quotas: dict[str, int] = {}
    for text in texts:
        if text.count("=") > 1 or "," in text or ":" in text:
            raise UserError("give one SIZE or ID=SIZE at a time, with an id and never its salt")
        name, equals, size = (part.strip() for part in text.rpartition("="))
        name = name.lower()
        if equals and not _TENANT.fullmatch(name):  # it may be a salt, so it is not shown
            raise UserError(
                "before = goes `unsalted`, or a tenant's id of 16 hex digits, never its salt. "
                "`printf %s SALT | sha256sum | cut -c1-16` gives the id"
            )
        if name in quotas:
            raise UserError(f"there are two quotas for {name or 'every tenant'}: give one")
        quotas[name] = _NO_QUOTA if size.lower() == "none" else _size_of(size)
    return quotas


def _size_of(text: str) -> int:
    try:
        size = parse_size(text)
    except UserError:  # it would show the text
        size = 0
    if not size:
        raise UserError("write SIZE or ID=SIZE, where a size is above 0 and has a unit, like 50GB")
    return size
