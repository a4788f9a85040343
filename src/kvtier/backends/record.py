"""Chunk format 1: the header that goes before a chunk's bytes, on disk and in the remote."""

import struct

import xxhash

from kvtier.protocol.keys import KEY_BYTES

FORMAT = 1
_MAGIC = b"KVTC"
_LAYOUT = struct.Struct(f"<4sI{KEY_BYTES}sQQ")  # magic, format, key, length, XXH3-64
HEADER_BYTES = _LAYOUT.size


def header_for(key: bytes, payload: memoryview) -> bytes:
    return _LAYOUT.pack(_MAGIC, FORMAT, key, len(payload), xxhash.xxh3_64_intdigest(payload))


def is_intact(header: bytes, key: bytes, payload: memoryview) -> bool:
    """Stored headers are compared, never parsed, so no field of theirs is ever trusted."""
    return header == header_for(key, payload)
