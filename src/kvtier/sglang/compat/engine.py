"""A running scheduler, its tree of prefixes, and its pools of KV."""

import math
import time
from typing import Any, NamedTuple, TypeAlias

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_cache import unified_cache_linker as linking
from sglang.srt.mem_cache.utils import get_hash_str

from kvtier.engine.frames import locals_of
from kvtier.errors import UserError
from kvtier.sglang.compat.names import lacking

Linker: TypeAlias = linking.UnifiedCacheLinker
LayerCounter = linking.LayerWiseLoadCounter


class Pool(NamedTuple):
    """The KV of layers that share their slots."""

    name: str  # as in transfers
    native: Any
    window: int | None
    is_replicated: bool  # on all ranks

    def tensors(self) -> list[tuple[int, int, int]]:
        """The address and length of each, and the bytes of a page in it."""
        return list(zip(*self.native.get_contiguous_buf_infos(), strict=True))


class Slots(NamedTuple):
    """A run of a prefix's tokens in one pool."""

    start: int
    indices: torch.Tensor


def check_attaches_at_start() -> None:
    """While it is detached, nothing tells it of new weights."""
    if not locals_of(Scheduler.__init__):
        raise UserError("kvtier attaches to SGLang only as that starts: restart the engine")


class Engine:
    """The scheduler that is building a linker now. Only `Hooks` uses it or its tree directly."""

    def __init__(self) -> None:
        self.scheduler = locals_of(Scheduler.__init__)["self"]
        self.tree: Any = locals_of(create_unified_radix_cache).get("cache")
        if self.tree is None:
            raise lacking("the tree where its linker is built")
        self._runner = self.scheduler.tp_worker.model_runner
        self.page_tokens: int = self.tree.page_size
        self.pools = self._find_pools()
        try:
            get_hash_str([0], None, 1)  # or the first hit would wait for a compiler
        except RuntimeError as error:
            raise UserError(f"SGLang cannot hash pages for a linker: {error}") from None

    def _find_pools(self) -> list[Pool]:
        tree, allocator = self.tree, self.tree.token_to_kv_pool_allocator
        kv, kind = allocator.get_kvcache(), type(allocator).__name__
        windows = [tree.components[slot] for slot in tree.window_slots()]
        if kind == "PagedTokenToKVPoolAllocator" and len(tree.components) == 1:
            return [_pool(linking.PoolName.KV, kv)]
        is_paged = kind == "SWATokenToKVPoolAllocator" and not allocator._swa_req_ring
        if is_paged and type(kv).__name__ == "SWAKVPool" and len(tree.components) == 2 and windows:
            (window,) = windows
            tokens = math.ceil(window.sliding_window_size / self.page_tokens) * self.page_tokens
            full = _pool(linking.PoolName.KV, kv.full_kv_pool)
            return [full, _pool(window.pool_name, kv.swa_kv_pool, tokens)]
        name = type(kv).__name__
        raise UserError(f"kvtier cannot copy SGLang's {name} under a {kind}: see docs/models.md")

    @property
    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._runner.model
        return model

    @property
    def vocabulary(self) -> dict[str, int]:
        tokenizer = self.scheduler.tokenizer
        return dict(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else {}

    @property
    def has_whole_weights(self) -> bool:
        """It is not asleep, nor paused for an update, nor amid one."""
        updater = self.scheduler.weight_updater
        is_changing = updater.offload_tags or updater._session is not None
        return not (is_changing or self.scheduler.pause_state.paused)

    def adapter_of(self, request: Any) -> tuple[str, str]:
        """Its name and its path, which are empty if it has been unloaded."""
        found = self._runner.lora_manager.lora_refs.get(request.lora_id)
        return (found.lora_name, found.lora_path) if found else ("", "")

    def match(self, request: Any) -> None:
        """Sets its `prefix_len`. That changes the tree, so every rank must do it."""
        request.init_next_round_input(self.tree, cow_mamba=False)

    # Loads.

    def begin_load(self, request: Any) -> None:
        """SGLang calls the linker's `lookup`, takes slots for the hit, and calls `prefetch`."""
        self.tree.linker.prefetch(request)

    def is_loading(self, request: Any) -> bool:
        return request.cache_request_handle in self.tree.linker.prefetches

    def is_load_wanted(self, request: Any) -> bool:
        load = self.tree.linker.prefetches.get(request.cache_request_handle)
        return load is not None and not load.discard

    def has_loaded(self, request: Any) -> bool:
        return request.cache_request_handle in self.tree.prefetch_loaded_tokens_by_reqid

    def give_up_load(self, request: Any) -> None:
        """The request goes on in other slots. These stay taken until the load has ended."""
        self.tree.linker.release_request(request.cache_request_handle)

    # Stores.

    def slots_of(self, node: Any) -> list[Slots]:
        """For each pool, the part of this node's prefix that a lock on it would keep."""
        full = Slots(0, self.tree.path_device_indices(node))
        window = self.pools[-1].window
        if not window:
            return [full]
        core, (slot,) = self.tree.tree_core, self.tree.window_slots()
        kept = min(window, self.tree.components[slot].sliding_window_size)
        start = end = len(full.indices)
        runs = [full.indices[:0]]
        for each in reversed(core.collect_path_info([node])[0]):
            indices = core.get_component_device_value(each.node_id, slot)
            if end - start >= kept or indices is None:
                break
            assert len(indices) == each.path_end - each.path_start
            start = each.path_start
            runs.insert(0, indices)
        return [full, Slots(start, torch.cat(runs))]

    def lock_for_store(self, node: Any, tokens: int) -> None:
        """Until the linker has reported its oldest store on every rank, as for SGLang's own."""
        linker, lock = self.tree.linker, self.tree.inc_lock_ref(node).to_dec_params()
        linker.pending_offloads.append(linking._PendingOffload(node, lock, [], time.perf_counter()))
        if linker.metrics is not None:
            linker.metrics.increment_linker_offload_tokens(tokens)


def _pool(name: str, native: Any, window: int | None = None) -> Pool:
    """A subclass may keep more than these do, so only the very classes are served."""
    kind = type(native).__name__
    if kind == "MHATokenToKVPool" and not native.is_quantized_kv_cache:
        if native.kv_cache_layout == "nhd":
            return Pool(name, native, window, False)
        kind += f" in the layout {native.kv_cache_layout}"
    if kind == "MLATokenToKVPool" and native.kv_scale_buffer is None and not native.use_dsa:
        return Pool(name, native, window, True)
    raise UserError(f"kvtier cannot copy all that SGLang keeps in this {kind}: see docs/models.md")
