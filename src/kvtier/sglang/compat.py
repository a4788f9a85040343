"""All that reaches into SGLang beyond its linker's interface. `check_names` tries it at start.

That interface tells of no request's arrival, turn or end, nor of a page's place in its prefix, and
it takes device slots for a hit while the request is still far back in the queue. So `Engine` hooks
the scheduler for those, and leaves to SGLang the slots, the tree and the agreement of the ranks.
"""

import functools
import inspect
import pkgutil
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from kvtier.errors import UserError
from kvtier.sglang import flags

_OTHER_RELEASE = "kvtier needs SGLang 1.0: this release lacks {}. Upgrade kvtier, or use 1.0.1"
try:
    import sglang
    from sglang.srt.arg_groups.fields.model import Model
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.configs import model_config
    from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult
    from sglang.srt.mem_cache.kv_cache_builder import uses_ssm_state
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.registry import create_unified_radix_cache
    from sglang.srt.mem_cache.unified_cache import unified_cache_linker as driver
    from sglang.srt.mem_cache.utils import get_hash_str
    from sglang.srt.server_args import prepare_server_args
except ImportError as _error:
    raise UserError(_OTHER_RELEASE.format(f"a module ({_error})")) from None

VERSION: str = sglang.__version__
Linker: TypeAlias = driver.UnifiedCacheLinker
LayerCounter = driver.LayerWiseLoadCounter
parse_arguments, flags_of, model_of = prepare_server_args, resolving_view, model_config_of

_UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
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
    _UPDATER: "update_weights_from_disk resume_memory_occupation offload_tags _session",
    "server_args:ServerArgs": """pp_size dcp_size attn_cp_size attn_dp_size nnodes page_size
        disaggregation_mode speculative_algorithm kv_cache_dtype enable_priority_scheduling
        schedule_low_priority_values_first""",
}
# Any other public method of the updater is taken to write weights.
_LEAVE_WEIGHTS = (
    *("init_weights_update_group", "destroy_weights_update_group", "get_weights_by_name"),
    *("save_remote_model", "save_sharded_model"),
    *("flush_cache_after_weight_update", "record_weight_version_after_update"),
)
_MAY_MOVE_WEIGHTS = ("release_memory_occupation", "resume_memory_occupation", "check_weights")


def field_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


@functools.cache
def check_names() -> None:
    wanted = {owner: names.split() for owner, names in NAMES.items()}
    wanted["server_args:ServerArgs"] += map(field_of, flags.REFUSED)
    for owner, names in wanted.items():
        try:
            found = pkgutil.resolve_name(f"sglang.srt.{owner}")
        except (ImportError, AttributeError):
            raise UserError(_OTHER_RELEASE.format(owner)) from None
        if missing := set(names) - _names_in(found):
            raise UserError(_OTHER_RELEASE.format(f"{owner}.{min(missing)}"))


def _names_in(owner: Any) -> set[str]:
    """With the fields of a class, which exist only in its methods' code."""
    names = {*dir(owner), *getattr(owner, "__annotations__", ())}
    for _, method in inspect.getmembers_static(owner, inspect.isfunction):
        names.update(inspect.unwrap(method).__code__.co_names)
    return names


# The model and its KV.


def model_flags(arguments: Any) -> dict[str, object]:
    """Those of SGLang's group of flags for the model."""
    given = flags_of(arguments)
    return {name: getattr(given, name) for name in Model.__struct_fields__}


def unserved_kind(model: Any) -> str:
    config = model.hf_config
    if uses_ssm_state(model):
        return "models with recurrent state"
    tests = (model_config.is_deepseek_dsa, model_config.is_deepseek_v4)
    if any(test(config) for test in (*tests, model_config.is_minimax_sparse)):
        return "sparse or compressed attention"
    if model.is_encoder_decoder:
        return "encoder-decoder models"
    if model.is_hybrid_swa and not model.full_attention_layer_ids:
        return "models whose every layer has a window"
    return ""


def uses_mla(model: Any) -> bool:
    return bool(model.attention_arch == model_config.AttentionArch.MLA)


class Pool(NamedTuple):
    """The KV of layers that share their slots."""

    name: str  # as in transfers
    native: Any
    window: int | None
    is_replicated: bool  # on all ranks

    def tensors(self) -> list[tuple[int, int, int]]:
        """The address and length of each, and the bytes of a page in it."""
        return list(zip(*self.native.get_contiguous_buf_infos(), strict=True))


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


# Requests.


def is_health_check(request: Any) -> bool:
    return bool(request.rid.startswith(HEALTH_CHECK_RID_PREFIX))


def has_ended(request: Any) -> bool:
    """Between two steps, a live request is in one of the scheduler's lists."""
    return request.owner_list is None


def most_cached(request: Any) -> int:
    """It is less if the prompt's log-probabilities are asked for."""
    tokens = len(request.origin_input_ids) + len(request.output_ids)
    return int(request._compute_max_prefix_len(tokens))


def key_of(request: Any) -> Any:
    """As the tree knows it, with media's hashes in its tokens or its salt."""
    return RadixKey.from_req(request, request.full_untruncated_fill_ids)


def is_decided_by_key(request: Any) -> bool:
    is_stream = request.session is not None and request.session.streaming
    has_inputs = request.positional_embed_overrides is not None or request.token_type_ids
    looks_ahead = request.bidir_prefix_len >= 0
    return not (is_stream or has_inputs or looks_ahead or key_of(request).media_identity.boundaries)


# The scheduler.


class Verdict(Enum):
    ADMIT = auto()
    SKIP = auto()  # later requests may overtake it
    STOP = auto()  # nobody else is admitted in this step


class Turn(NamedTuple):
    """SGLang has room for the whole request, and is about to compute it."""

    request: Any
    tokens: int  # that it will take on the device, its output's among them
    is_chunked: bool  # it would fill several steps
    seats: int  # for so many more requests
    window_room: int
    reserve: Callable[[int], None]  # keeps so many tokens from the later requests of this step


class Slots(NamedTuple):
    """A run of a prefix's tokens in one pool."""

    start: int
    indices: torch.Tensor


class Listener(Protocol):
    """Every rank makes the same calls in the same order."""

    def arrive(self, request: Any) -> None: ...
    def before_step(self) -> None: ...
    def loads_published(self) -> None: ...
    def reserved_tokens(self) -> int: ...
    def will_free_slots(self) -> bool: ...
    def consider(self, turn: Turn) -> Verdict: ...
    def batch_begins(self, requests: Sequence[Any], extends: Sequence[range]) -> None: ...
    def batch_ended(self) -> None: ...
    def idle(self) -> None: ...
    def inserted(self, request: Any, node: Any, tokens: int) -> None: ...
    def has_copies(self, loads_too: bool) -> bool: ...
    def wait_for_copies(self) -> None: ...


class WeightListener(Protocol):
    def may_change(self, is_written: bool) -> None: ...
    def reloaded(self, path: str, load_format: str | None, since: float) -> None: ...
    def flushed(self) -> None: ...


def check_attaches_at_start() -> None:
    """While it is detached, nothing tells it of new weights."""
    if _local_of(Scheduler.__init__, "self") is None:
        raise UserError("kvtier attaches to SGLang only as that starts: restart the engine")


class Engine:
    """The scheduler that is building a linker now, and its tree."""

    def __init__(self) -> None:
        self._scheduler = _local_of(Scheduler.__init__, "self")
        self._tree = _local_of(create_unified_radix_cache, "cache")
        if self._tree is None:
            raise UserError(_OTHER_RELEASE.format("the tree where its linker is built"))
        self._runner = self._scheduler.tp_worker.model_runner
        self._inserting: Any = None
        self.page_tokens: int = self._tree.page_size
        self.pools = self._find_pools()
        try:
            get_hash_str([0], None, 1)  # or the first hit would wait for a compiler
        except RuntimeError as error:
            raise UserError(f"SGLang cannot hash pages for a linker: {error}") from None

    def _find_pools(self) -> list[Pool]:
        tree, allocator = self._tree, self._tree.token_to_kv_pool_allocator
        kv, kind = allocator.get_kvcache(), type(allocator).__name__
        windows = [tree.components[slot] for slot in tree.window_slots()]
        if kind == "PagedTokenToKVPoolAllocator" and len(tree.components) == 1:
            return [_pool(driver.PoolName.KV, kv)]
        is_paged = kind == "SWATokenToKVPoolAllocator" and not allocator._swa_req_ring
        if is_paged and type(kv).__name__ == "SWAKVPool" and len(tree.components) == 2 and windows:
            (window,) = windows
            tokens = -(-window.sliding_window_size // self.page_tokens) * self.page_tokens
            full = _pool(driver.PoolName.KV, kv.full_kv_pool)
            return [full, _pool(window.pool_name, kv.swa_kv_pool, tokens)]
        name = type(kv).__name__
        raise UserError(f"kvtier cannot copy SGLang's {name} under a {kind}: see docs/models.md")

    @property
    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._runner.model
        return model

    @property
    def vocabulary(self) -> dict[str, int]:
        tokenizer = self._scheduler.tokenizer
        return dict(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else {}

    @property
    def has_whole_weights(self) -> bool:
        """It is not asleep, nor paused for an update, nor amid one."""
        updater = self._scheduler.weight_updater
        is_changing = updater.offload_tags or updater._session is not None
        return not (is_changing or self._scheduler.pause_state.paused)

    def adapter_of(self, request: Any) -> tuple[str, str]:
        """Its name and its path, which are empty if it has been unloaded."""
        found = self._runner.lora_manager.lora_refs.get(request.lora_id)
        return (found.lora_name, found.lora_path) if found else ("", "")

    def match(self, request: Any) -> None:
        """Sets its `prefix_len`. That changes the tree, so every rank must do it."""
        request.init_next_round_input(self._tree, cow_mamba=False)

    # Loads.

    def begin_load(self, request: Any) -> None:
        """SGLang calls the linker's `lookup`, takes slots for the hit, and calls `prefetch`."""
        self._tree.linker.prefetch(request)

    def is_loading(self, request: Any) -> bool:
        return request.cache_request_handle in self._tree.linker.prefetches

    def is_load_wanted(self, request: Any) -> bool:
        load = self._tree.linker.prefetches.get(request.cache_request_handle)
        return load is not None and not load.discard

    def has_loaded(self, request: Any) -> bool:
        return request.cache_request_handle in self._tree.prefetch_loaded_tokens_by_reqid

    def give_up_load(self, request: Any) -> None:
        """The request goes on in other slots. These stay taken until the load has ended."""
        self._tree.linker.release_request(request.cache_request_handle)

    # Stores.

    def slots_of(self, node: Any) -> list[Slots]:
        """For each pool, the part of this node's prefix that a lock on it would keep."""
        found = [Slots(0, self._tree.path_device_indices(node))]
        if window := self.pools[-1].window:
            core, (slot,) = self._tree.tree_core, self._tree.window_slots()
            kept = self._tree.components[slot].sliding_window_size
            start = end = len(found[0].indices)
            runs = [found[0].indices[:0]]
            for each in reversed(core.collect_path_info([node])[0]):
                indices = core.get_component_device_value(each.node_id, slot)
                if end - start >= min(kept, window) or indices is None:
                    break
                assert len(indices) == each.path_end - each.path_start
                start = each.path_start
                runs.insert(0, indices)
            found.append(Slots(start, torch.cat(runs)))
        return found

    def lock_for_store(self, node: Any, tokens: int) -> None:
        """Until the linker has reported its oldest store on every rank, as for SGLang's own."""
        linker, lock = self._tree.linker, self._tree.inc_lock_ref(node).to_dec_params()
        linker.pending_offloads.append(driver._PendingOffload(node, lock, [], time.perf_counter()))
        if linker.metrics is not None:
            linker.metrics.increment_linker_offload_tokens(tokens)

    # Hooks.

    def hook(self, listener: Listener, weights: WeightListener, linker: object) -> None:
        """They do nothing once the linker has been detached."""
        scheduler, tree = self._scheduler, self._tree

        def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
            call = getattr(owner, name)

            def hooked(*args: Any, **kwargs: Any) -> Any:
                if tree.linker is None or tree.linker.cache_linker is not linker:
                    return call(*args, **kwargs)
                return hook(call, *args, **kwargs)

            setattr(owner, name, hooked)

        self._listener, self._weights = listener, weights
        tree.init_cache_linker = functools.partial(self._link, tree.init_cache_linker)
        around(scheduler, "_prefetch_kvcache", lambda _, request: listener.arrive(request))
        around(tree, "check_hicache_events", self._poll)
        around(scheduler, "get_prefill_adder_class", lambda call: _gated(call(), self._select))
        around(scheduler, "update_running_batch", self._decode)
        around(scheduler, "run_batch", self._run_batch)
        around(scheduler, "process_batch_result", _then(listener.batch_ended))
        around(scheduler, "on_idle", _then(listener.idle))
        around(tree, "_checkpoint_into_tree", self._checkpoint)
        around(tree, "insert", self._insert)
        around(scheduler, "process_paused_linker_io", lambda _: self._poll_copies())
        around(scheduler, "flush_cache", self._flush)
        around(scheduler, "handle_update_weight_version", _then(lambda: weights.may_change(True)))
        self._is_updating = False
        updater = pkgutil.resolve_name(f"sglang.srt.{_UPDATER}")  # it has no instance yet
        for name, _ in inspect.getmembers(updater, inspect.isfunction):
            if not name.startswith("_") and name not in _LEAVE_WEIGHTS:
                around(updater, name, functools.partial(self._update, name))

    def _link(self, call: Callable[[Any], None], linker: Any) -> None:
        call(linker)
        self._tree.prefetch_stop_policy = flags.CONFIG["prefetch_policy"]
        # SGLang would offer each node once, without its request. `inserted` takes that over.
        self._tree.write_through_threshold = 1 << 30

    def _poll(self, call: Callable[[], None]) -> None:
        self._listener.before_step()
        call()
        self._listener.loads_published()

    def _select(self, adder: Any, call: Callable[..., Any], request: Any, **kwargs: Any) -> Any:
        budget, listener = adder.memory_budget, self._listener

        def reserve(tokens: int) -> None:
            budget.total_offset += tokens

        if not adder.has_reserved:
            adder.has_reserved = True
            reserve(listener.reserved_tokens())
        admission = call(request, **kwargs)
        if isinstance(admission, AddReqResult):
            # After NO_TOKEN, SGLang would admit nobody until a running request has ended.
            return AddReqResult.OTHER if listener.will_free_slots() else admission
        running = adder.running_batch
        seats = self._scheduler.get_num_allocatable_reqs(len(running.reqs), running_batch=running)
        turn = Turn(
            request,
            kwargs["total_tokens"],
            admission.is_chunked,
            seats - len(adder.can_run_list),
            budget.remaining_window_tokens,
            reserve,
        )
        results = {Verdict.SKIP: AddReqResult.CONTINUE, Verdict.STOP: AddReqResult.OTHER}
        return results.get(listener.consider(turn), admission)

    def _decode(self, call: Callable[[Any], Any], batch: Any) -> Any:
        """Short of slots that a copy still has, SGLang would fail its last running request."""
        if self._listener.will_free_slots() and not batch.check_decode_mem():
            return None
        return call(batch)

    def _run_batch(self, call: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        extends = []
        if batch.forward_mode.is_extend():
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=False)
            extends = [range(start, start + tokens) for start, tokens in spans]
        self._listener.batch_begins(batch.reqs, extends)
        return call(batch, *args, **kwargs)

    def _checkpoint(self, call: Callable[..., None], request: Any, **kwargs: Any) -> None:
        outer, self._inserting = self._inserting, request
        try:
            call(request, **kwargs)
        finally:
            self._inserting = outer

    def _insert(self, call: Callable[[Any], Any], params: Any) -> Any:
        result = call(params)
        # A checkpoint's second insert only splits the node at the prompt's end.
        request, self._inserting = self._inserting, None
        if request is not None and len(params.key):
            self._listener.inserted(request, result.last_device_node, len(params.key))
        return result

    def _poll_copies(self) -> bool:
        """False if there are none to wait for. Outside a pause, a load's request comes first."""
        if not self._listener.has_copies(loads_too=self._scheduler.pause_state.paused):
            return False
        self._listener.wait_for_copies()
        self._tree.check_hicache_events()
        return True

    def _finish_copies(self) -> None:
        """SGLang would refuse to flush or sleep, even with the new weights in place already."""
        while self._poll_copies():
            pass

    def _flush(self, call: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        self._finish_copies()
        succeeded = call(*args, **kwargs)
        if succeeded and not self._is_updating:
            self._weights.flushed()
        return succeeded

    def _update(self, name: str, call: Callable[..., Any], updater: Any, order: Any) -> Any:
        self._finish_copies()
        self._weights.may_change(name not in _MAY_MOVE_WEIGHTS)
        started, self._is_updating = time.time(), True
        try:
            result = call(updater, order)
        finally:
            self._is_updating = False
        if name == "update_weights_from_disk" and not updater.offload_tags:
            path = order.model_path if result.success else ""
            self._weights.reloaded(path, order.load_format, started)
        return result


@functools.cache
def _gated(adder_class: Any, select: Callable[..., Any]) -> Any:
    def select_or_load(adder: Any, request: Any, **kwargs: Any) -> Any:
        call = functools.partial(adder_class._select_prefill_admission, adder)
        return select(adder, call, request, **kwargs)

    members = {"_select_prefill_admission": select_or_load, "has_reserved": False}
    return type(adder_class.__name__, (adder_class,), members)


def _then(callback: Callable[[], None]) -> Callable[..., Any]:
    def hook(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        callback()
        return result

    return hook


def _local_of(function: Any, name: str) -> Any:
    """A variable of the running call of this function, or None."""
    frame, code = inspect.currentframe(), inspect.unwrap(function).__code__
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals.get(name)
