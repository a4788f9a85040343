"""A quota is `SIZE` for every tenant, or `ID=SIZE` for one."""

import re
from collections.abc import Iterable

from kvtier.errors import UserError
from kvtier.settings.sizes import parse_size

_TENANT = re.compile("[0-9a-f]{16}|unsalted")


def parse_quotas(texts: Iterable[str]) -> dict[str, int]:
    """Bytes by tenant. The name "" stands for every other one."""
    quotas: dict[str, int] = {}
    for text in texts:
        name, equals, size = (part.strip() for part in text.rpartition("="))
        name = name.lower()
        if equals and not _TENANT.fullmatch(name):  # it may be a salt, so it is not shown
            raise UserError(
                "before = goes `unsalted`, or a tenant's id of 16 hex digits, never its salt. "
                "`printf %s SALT | sha256sum | cut -c1-16` gives the id"
            )
        if name in quotas:
            raise UserError(f"there are two quotas for {name or 'every tenant'}: give one")
        quotas[name] = parse_size(size)
        if not quotas[name]:
            raise UserError("a quota cannot be 0: give a size, or leave it out")
    return quotas
