"""Hooks in SGLang's scheduler, for what its linker's interface does not tell.

That tells of no request's arrival, turn or end, nor of a page's place in its prefix, and it takes
device slots for a hit while the request is still far back in the queue. The slots, the tree and the
agreement of the ranks are left to SGLang.
"""

import functools
import inspect
import pkgutil
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

from kvtier.sglang import flags
from kvtier.sglang.compat.engine import Engine
from kvtier.sglang.compat.names import UPDATER

# Any other public method of the updater is taken to write weights.
_LEAVE_WEIGHTS = (
    *("init_weights_update_group", "destroy_weights_update_group", "get_weights_by_name"),
    *("save_remote_model", "save_sharded_model"),
    *("flush_cache_after_weight_update", "record_weight_version_after_update"),
)
_MAY_MOVE_WEIGHTS = ("release_memory_occupation", "resume_memory_occupation", "check_weights")


class Verdict(Enum):
    ADMIT = auto()
    SKIP = auto()  # later requests may overtake it
    STOP = auto()  # nobody else is admitted in this step


class Candidate(NamedTuple):
    """SGLang has room for the whole request, and is about to compute it."""

    request: Any
    tokens: int  # that it will take on the device, its output's among them
    is_chunked: bool  # it would fill several steps
    seats: int  # for so many more requests
    window_room: int
    reserve: Callable[[int], None]  # keeps so many tokens from the later requests of this step


class Listener(Protocol):
    """Every rank makes the same calls in the same order."""

    def arrive(self, request: Any) -> None: ...
    def before_step(self) -> None: ...
    def loads_published(self) -> None: ...
    def reserved_tokens(self) -> int: ...
    def will_free_slots(self) -> bool: ...
    def consider(self, candidate: Candidate) -> Verdict: ...
    def batch_begins(self, batch: Sequence[Any], extends: Sequence[range]) -> None: ...
    def batch_ended(self) -> None: ...
    def idle(self) -> None: ...
    def inserted(self, request: Any, node: Any, tokens: int) -> None: ...
    def has_copies(self, loads_too: bool) -> bool: ...
    def wait_for_copies(self) -> None: ...


class WeightListener(Protocol):
    def may_change(self, is_written: bool) -> None: ...
    def reloaded(self, path: str, load_format: str | None, since: float) -> None: ...
    def flushed(self) -> None: ...


class Hooks:
    def __init__(self, engine: Engine, listener: Listener, weights: WeightListener) -> None:
        self._scheduler, self._tree = engine.scheduler, engine.tree
        self._listener = listener
        self._weights = weights
        self._inserting: Any = None  # the request whose KV is going into the tree
        self._is_updating = False

    def install(self, linker: object) -> None:
        """They do nothing once the linker has been detached."""
        scheduler, tree = self._scheduler, self._tree
        listener, weights = self._listener, self._weights

        def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
            call = getattr(owner, name)

            def hooked(*args: Any, **kwargs: Any) -> Any:
                if tree.linker is None or tree.linker.cache_linker is not linker:
                    return call(*args, **kwargs)
                return hook(call, *args, **kwargs)

            setattr(owner, name, hooked)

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
        updater = pkgutil.resolve_name(f"sglang.srt.{UPDATER}")  # it has no instance yet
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
        candidate = Candidate(
            request,
            kwargs["total_tokens"],
            admission.is_chunked,
            seats - len(adder.can_run_list),
            budget.remaining_window_tokens,
            reserve,
        )
        verdict = listener.consider(candidate)
        if verdict is Verdict.ADMIT:
            return admission
        return AddReqResult.CONTINUE if verdict is Verdict.SKIP else AddReqResult.OTHER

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
