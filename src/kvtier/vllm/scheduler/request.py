"""vLLM's requests and its block pool, as `kvtier.engine` sees them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from vllm.v1.request import RequestStatus

from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.protocol import keys
from kvtier.vllm import compat
from kvtier.vllm.scheduler import hashes


class VllmRequest:
    def __init__(self, request: Any, manager: Any, hash_tokens: int, lookahead: int) -> None:
        self.id: str = request.request_id
        self.priority: int = request.priority
        self.tenant = keys.tenant_id(request.cache_salt)
        self.fork = 0
        self.native = request
        self._manager = manager
        self._hash_tokens = hash_tokens
        self._lookahead = lookahead

    @property
    def tokens(self) -> int:
        return int(self.native.num_tokens)

    @property
    def most_cached(self) -> int:
        return self.tokens - 1

    @property
    def prompt_tokens(self) -> int:
        return int(self.native.num_prompt_tokens)

    @property
    def output_tokens(self) -> int:
        return int(self.native.num_output_tokens)

    @property
    def is_loading(self) -> bool:
        return self.native.status is RequestStatus.WAITING_FOR_REMOTE_KVS

    @property
    def shares_blocks(self) -> bool:
        return bool(self._manager.prefix_cache_lookup_enabled(self.native))

    def tokens_on_device(self) -> int:
        return compat.tokens_on_device(self._manager, self.native)

    def block_tables(self) -> BlockTables:
        tables: BlockTables = self._manager.get_block_ids(self.id)
        return tables

    def fingerprint(self) -> bytes:
        return hashes.fingerprint(self.native)

    def hasher(self, salt: bytes, chunk_tokens: int) -> hashes.VllmHasher:
        return hashes.VllmHasher(
            self.native, salt, chunk_tokens, self._hash_tokens, self._lookahead
        )


class VllmBlocks:
    def __init__(self, block_pool: Any) -> None:
        self.capacity: int = block_pool.num_gpu_blocks
        self._pool = block_pool

    @property
    def free(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def hold(self, blocks: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[block] for block in blocks])

    def release(self, blocks: Sequence[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[block] for block in blocks])

    def evict_first(self, blocks: Sequence[int]) -> None:
        compat.evict_first(self._pool, [self._pool.blocks[block] for block in blocks])

    def next_evicted(self, count: int) -> Iterable[int]:
        queue = self._pool.free_block_queue.iter_blocks_after(None)
        return (block.block_id for block in islice(queue, max(0, count)))

    def contents(self, blocks: Sequence[int]) -> list[object]:
        """vLLM makes a new key each time that it caches a block."""
        return [self._pool.blocks[block].block_hash for block in blocks]


def tokens_with_kv(request: Any) -> int | None:
    """Steps in flight may have guessed tokens, and the last token never gets KV."""
    if request.status == RequestStatus.FINISHED_ERROR:
        return None
    computed = request.num_computed_tokens - request.num_in_flight_tokens
    return int(min(computed, request.num_tokens - 1))
