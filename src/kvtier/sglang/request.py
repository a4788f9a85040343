"""SGLang's requests, as `kvtier.engine` sees them."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec

from kvtier.engine.scheduler.block_tables import NULL_BLOCK
from kvtier.engine.scheduler.hints import Hints
from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.protocol import keys
from kvtier.sglang.compat import requests

_MOST_PRIORITY = 1 << 62


def numbered_pages(first: int, stop: int) -> Sequence[int]:
    """A block table of a prefix's own pages, counted from 1. Those before `first` are gone.

    Which device slots they are in is known only on the device, and `Transfers` looks that up.
    """
    return [NULL_BLOCK] * first + list(range(first + 1, stop + 1))


class SglangRequest:
    shares_blocks = True

    def __init__(self, request: Any, page_tokens: int, priority_sign: int, adapter: str) -> None:
        self.id: str = request.rid
        priority = priority_sign * (request.priority or 0)
        self.priority = max(-_MOST_PRIORITY, min(priority, _MOST_PRIORITY))
        self.tenant = keys.tenant_id(requests.key_of(request).request_cache_salt)
        self.fork = 0
        self.native = request
        self.is_loading = False
        self.has_loaded = False  # since it last computed
        self.inserted = 0  # its tokens that have been in the tree
        self.locked: BlockTables = [(), ()]  # its pages that a store could keep at this moment
        self._page_tokens = page_tokens
        self._adapter = adapter

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def most_cached(self) -> int:
        return requests.most_cached(self.native) // self._page_tokens * self._page_tokens

    @property
    def prompt_tokens(self) -> int:
        return len(self.native.origin_input_ids)

    @property
    def output_tokens(self) -> int:
        return len(self.native.output_ids)

    def tokens_on_device(self) -> int:
        return int(self.native.prefix_len)

    def block_tables(self) -> BlockTables:
        return self.locked

    def fingerprint(self) -> bytes:
        return keys.fingerprint(self.native.origin_input_ids, self._adapter or None)

    def hasher(self, salt: bytes, chunk_tokens: int) -> "SglangHasher":
        return SglangHasher(self.native, salt, chunk_tokens)


class SglangHasher:
    """Part of key format 1. SGLang's own hashes have an adapter's id, which is random."""

    def __init__(self, request: Any, salt: bytes, chunk_tokens: int) -> None:
        key = requests.key_of(request)
        extra_key = (key.extra_key or "").removesuffix(request.lora_id or "")
        self._request = request
        self._salt = salt + chunk_tokens.to_bytes(4)
        self._chunk_tokens = chunk_tokens
        self._chain = hashlib.sha256(msgspec.msgpack.encode([key.cache_salt, extra_key]))
        self._prefix_hashes: list[bytes] = []

    def prefix_hashes(self, tokens: int) -> list[bytes]:
        size = self._chunk_tokens
        if tokens // size > len(self._prefix_hashes):
            known = requests.key_of(self._request).token_ids
            last = min(tokens, len(known)) - size
            for start in range(len(self._prefix_hashes) * size, last + 1, size):
                self._chain.update(array("q", known[start : start + size]))
                self._prefix_hashes.append(keys.prefix_hash(self._salt, self._chain.digest()))
        return self._prefix_hashes[: tokens // size]

    def with_tail(self, name: str, end: int) -> list[bytes]:
        return []  # SGLang hands over by its own means


def hints_of(request: Any) -> Hints:
    hints = Hints()
    hints.read_params(request.sampling_params.custom_params or {})
    hints.read_envelope(request.kv_hints)
    return hints
