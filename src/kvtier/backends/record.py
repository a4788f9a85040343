"""Chunk format 1: the header that goes before a chunk's bytes, on disk and in the remote."""

import struct

import xxhash

from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.protocol.keys import KEY_BYTES

FORMAT = 1
_MAGIC = b"KVTC"
_LAYOUT = struct.Struct(f"<4sI{KEY_BYTES}sQQ")  # magic, format, key, length, XXH3-64
HEADER_BYTES = _LAYOUT.size


def payload_of(ref: ChunkRef, pool: memoryview) -> memoryview:
    return pool[ref.offset : ref.offset + ref.size]


def header_for(key: bytes, payload: memoryview) -> bytes:
    return _LAYOUT.pack(_MAGIC, FORMAT, key, len(payload), xxhash.xxh3_64_intdigest(payload))


def verify(header: bytes, key: bytes, payload: memoryview) -> Outcome:
    """Stored headers are compared, never parsed, so no field of theirs is ever trusted."""
    return Outcome.OK if header == header_for(key, payload) else Outcome.CORRUPT
