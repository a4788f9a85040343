"""Key format 1. A change here makes all stored chunks unreachable.

A key is a prefix hash and a shard id. The hash names a position in a prefix, within a namespace.
The id names one KV group on one shard, with all that decides how its bytes are laid out.
"""

import hashlib
from collections.abc import Mapping

import msgspec

KEY_FORMAT = 1
HASH_BYTES = 16
SHARD_ID_BYTES = 8
KEY_BYTES = HASH_BYTES + SHARD_ID_BYTES


def digest(fields: Mapping[str, object]) -> bytes:
    encoded = msgspec.json.encode([KEY_FORMAT, sorted(fields.items())])
    return hashlib.sha256(encoded).digest()


def prefix_hash(salt: bytes, block_hash: bytes) -> bytes:
    return hashlib.sha256(salt + block_hash).digest()[:HASH_BYTES]


def shard_id(fields: Mapping[str, object]) -> bytes:
    return digest(fields)[:SHARD_ID_BYTES]
