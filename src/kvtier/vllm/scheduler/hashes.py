"""A request's prefix hashes, from vLLM's block hashes. They are part of key format 1."""

from array import array
from typing import Any

import msgspec

from kvtier.protocol import keys


class VllmHasher:
    """A draft model's KV depends on the next `lookahead` tokens, so its hashes do too."""

    def __init__(
        self, request: Any, salt: bytes, chunk_tokens: int, hash_tokens: int, lookahead: int
    ) -> None:
        self._request = request
        self._salt = salt + chunk_tokens.to_bytes(4)
        self._chunk_tokens = chunk_tokens
        self._hash_tokens = hash_tokens
        self._lookahead = lookahead
        self._prefix_hashes: list[bytes] = []

    def prefix_hashes(self, tokens: int) -> list[bytes]:
        request, size = self._request, self._chunk_tokens
        hashes = request.block_hashes
        known = min(len(hashes) * self._hash_tokens, request.num_tokens - self._lookahead)
        count = max(0, min(tokens, known)) // size
        for end in range((len(self._prefix_hashes) + 1) * size, count * size + 1, size):
            content = hashes[end // self._hash_tokens - 1]
            if self._lookahead:
                content += array("q", request.all_token_ids[end : end + self._lookahead]).tobytes()
            self._prefix_hashes.append(keys.prefix_hash(self._salt, content))
        return self._prefix_hashes[:count]

    def with_tail(self, name: str, end: int) -> list[bytes]:
        """vLLM has no hash for a partial block. A client chooses the name that the decoder looks
        for, so the tail's hash covers its content as well.
        """
        request, whole = self._request, (end - 1) // self._chunk_tokens
        prefix_hashes = self.prefix_hashes(whole * self._chunk_tokens)
        if len(prefix_hashes) < whole:
            return []
        tokens = list(request.all_token_ids[whole * self._chunk_tokens : end])
        media = [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()]
        parent = prefix_hashes[-1:]
        owner = [request.cache_salt, _adapter(request)]
        content = msgspec.msgpack.encode([name, parent, tokens, media, owner])
        return [*prefix_hashes, keys.prefix_hash(self._salt, b"tail" + content)]


def fingerprint(request: Any) -> bytes:
    return keys.fingerprint(request.all_token_ids, _adapter(request))


def _adapter(request: Any) -> Any:
    return request.lora_request and request.lora_request.lora_name
