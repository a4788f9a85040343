"""Key format 1. A change here makes all stored chunks unreachable.

A key is a prefix hash and a shard id. The hash names a position in a prefix, within a namespace.
The id names one KV group on one shard, with all that decides how its bytes are laid out.
"""

import hashlib
from collections.abc import Mapping, Sequence

import msgspec

KEY_FORMAT = 1
HASH_BYTES = 16
SHARD_ID_BYTES = 8
KEY_BYTES = HASH_BYTES + SHARD_ID_BYTES
TENANT_BYTES = 8
_FINGERPRINT_TOKENS = 256


def digest(fields: Mapping[str, object]) -> bytes:
    encoded = msgspec.json.encode([KEY_FORMAT, sorted(fields.items())])
    return hashlib.sha256(encoded).digest()


def prefix_hash(salt: bytes, block_hash: bytes) -> bytes:
    return hashlib.sha256(salt + block_hash).digest()[:HASH_BYTES]


def shard_id(fields: Mapping[str, object]) -> bytes:
    return digest(fields)[:SHARD_ID_BYTES]


def fingerprint(tokens: Sequence[int], adapter: str | None) -> bytes:
    """The same for a prompt in every engine, namespace and tenant. It is not stored."""
    content = msgspec.msgpack.encode([list(tokens[:_FINGERPRINT_TOKENS]), adapter])
    return hashlib.sha256(content).digest()[:HASH_BYTES]


def tenant_id(salt: str | None) -> bytes:
    """What stands for a `cache_salt` outside its engine. It is empty without one."""
    if not salt:
        return b""
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest()[:TENANT_BYTES]


def tenant_name(tenant: bytes) -> str:
    """As status, metrics and quotas have it."""
    return tenant.hex() or "unsalted"
