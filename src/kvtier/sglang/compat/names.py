"""The names that kvtier uses in SGLang. A release that lacks one is refused."""

import functools
import inspect
import pkgutil
from typing import Any

from kvtier.errors import UserError
from kvtier.sglang import flags

UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
# By their owner, under sglang.srt. Other files use some of the plain fields of Req and ServerArgs.
NAMES = {
    "managers.scheduler:Scheduler": """_prefetch_kvcache get_prefill_adder_class run_batch
        get_num_allocatable_reqs process_batch_result update_running_batch on_idle flush_cache
        handle_update_weight_version tp_worker tokenizer pause_state weight_updater
        process_paused_linker_io""",
    "managers.scheduler_components.prefill_admission:PrefillAdder": """_select_prefill_admission
        memory_budget can_run_list running_batch""",
    "managers.scheduler_components.prefill_admission:_PrefillAdmission": "is_chunked",
    "mem_cache.prefill_budget:PrefillBudget": "total_offset remaining_window_tokens",
    "managers.schedule_batch:ScheduleBatch": """reqs forward_mode check_decode_mem prefix_lens
        extend_lens""",
    "managers.req:Req": """rid priority origin_input_ids output_ids full_untruncated_fill_ids
        prefix_len swa_branching_seqlen finished_reason sampling_params kv_hints lora_id
        session bidir_prefix_len positional_embed_overrides token_type_ids owner_list
        cache_request_handle init_next_round_input _compute_max_prefix_len""",
    "mem_cache.radix_cache:RadixKey": """from_req token_ids extra_key cache_salt request_cache_salt
        media_identity""",
    "mem_cache.unified_radix_cache:UnifiedRadixCache": """_checkpoint_into_tree insert linker
        check_hicache_events path_device_indices inc_lock_ref window_slots components tree_core
        write_through_threshold prefetch_stop_policy prefetch_loaded_tokens_by_reqid
        init_cache_linker""",
    "mem_cache.unified_cache.unified_tree_core_interface:UnifiedTreeCoreInterface": """
        collect_path_info get_component_device_value""",
    "mem_cache.unified_cache.unified_cache_linker": "_PendingOffload",
    "mem_cache.unified_cache.unified_cache_linker:UnifiedCacheLinkerWrapper": """prefetch metrics
        prefetches pending_offloads release_request""",
    "mem_cache.memory_pool:MHATokenToKVPool": """get_contiguous_buf_infos kv_cache_layout
        is_quantized_kv_cache""",
    "mem_cache.memory_pool:MLATokenToKVPool": "get_contiguous_buf_infos kv_scale_buffer use_dsa",
    "mem_cache.swa_memory_pool:SWAKVPool": "full_kv_pool swa_kv_pool",
    "mem_cache.allocator.swa:SWATokenToKVPoolAllocator": "_swa_req_ring",
    "lora.lora_manager:LoRAManager": "lora_refs",
    UPDATER: "update_weights_from_disk resume_memory_occupation offload_tags _session",
    "server_args:ServerArgs": """pp_size dcp_size attn_cp_size attn_dp_size dp_size nnodes page_size
        disaggregation_mode speculative_algorithm kv_cache_dtype enable_priority_scheduling
        schedule_low_priority_values_first""",
}


def lacking(what: str) -> UserError:
    return UserError(
        f"kvtier needs SGLang 1.0: this release lacks {what}. Upgrade kvtier, or use 1.0.1"
    )


@functools.cache
def check_names() -> None:
    wanted = {owner: names.split() for owner, names in NAMES.items()}
    wanted["server_args:ServerArgs"] += map(flags.field_of, flags.REFUSED)
    for owner, names in wanted.items():
        try:
            found = pkgutil.resolve_name(f"sglang.srt.{owner}")
        except (ImportError, AttributeError):
            raise lacking(owner) from None
        if missing := set(names) - _names_in(found):
            raise lacking(f"{owner}.{min(missing)}")


def _names_in(owner: Any) -> set[str]:
    """With the fields of a class, which exist only in its methods' code."""
    names = {*dir(owner), *getattr(owner, "__annotations__", ())}
    for _, method in inspect.getmembers_static(owner, inspect.isfunction):
        names.update(inspect.unwrap(method).__code__.co_names)
    return names
