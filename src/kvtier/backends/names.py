"""Keys and tenants as they stand in the names of files and of remote entries."""

from kvtier.protocol.keys import KEY_BYTES, TENANT_BYTES

KEY_PATTERN = f"[0-9a-f]{{{2 * KEY_BYTES}}}"
TENANT_PATTERN = f"[0-9a-f]{{{2 * TENANT_BYTES}}}"


def entry_name(key: bytes, tenant: bytes, separator: str = ":") -> str:
    """The tenant comes first, so that a store can list one tenant's entries."""
    return f"{tenant.hex()}{separator}{key.hex()}" if tenant else key.hex()
