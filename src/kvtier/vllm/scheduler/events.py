"""vLLM's KV events for what the node's cache holds, so that routers can send requests to it."""

from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash

from kvtier.engine.scheduler.interfaces import EngineRequest

MEDIUM = "CPU"


class Events:
    def __init__(self, hash_tokens: int) -> None:
        self._hash_tokens = hash_tokens
        self._published: dict[bytes, list[Any]] = {}  # prefix hash -> vLLM's hashes
        self._events: list[Any] = []

    def stored(self, request: EngineRequest, prefix_hash: bytes, tokens: range) -> None:
        if prefix_hash in self._published:
            return
        native, size = request.native, self._hash_tokens
        lora = native.lora_request
        first = tokens.start // size
        known = native.block_hashes[max(0, first - 1) : tokens.stop // size]
        hashes = [maybe_convert_block_hash(each) for each in known]
        parent = hashes.pop(0) if first else None
        self._published[prefix_hash] = hashes
        extra = [
            generate_block_hash_extra_keys(native, at, at + size, 0)[0] for at in tokens[::size]
        ]
        self._events.append(
            BlockStored(
                block_hashes=hashes,
                parent_block_hash=parent,
                token_ids=list(native.all_token_ids[tokens.start : tokens.stop]),
                block_size=size,
                lora_id=lora and lora.adapter_id,
                medium=MEDIUM,
                lora_name=lora and lora.name,
                extra_keys=extra if any(extra) else None,
            )
        )

    def removed(self, prefix_hashes: list[bytes]) -> None:
        hashes = []
        for prefix_hash in prefix_hashes:
            hashes += self._published.pop(prefix_hash, [])
        if hashes:
            self._events.append(BlockRemoved(block_hashes=hashes, medium=MEDIUM))

    def all_removed(self) -> None:
        self.removed(list(self._published))

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events
