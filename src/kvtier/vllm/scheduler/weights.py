"""When vLLM's weights may have changed. It tells a connector of no update."""

import time
from typing import Any

from kvtier.engine.identity import checksum, weights
from kvtier.engine.identity.watch import WeightWatch
from kvtier.engine.scheduler.tracker import RequestTracker
from kvtier.vllm import compat
from kvtier.vllm.worker.weights import checksum_of

# vLLM makes these calls itself, some for every health check.
_READ_ONLY = (
    *("has_incomplete_weight_update", "compute_weight_checksums", "synchronize_device"),
    *("get_model_inspection", "release_late_interaction_query_cache"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
)


class VllmWeightWatch(WeightWatch):
    def __init__(
        self,
        tracker: RequestTracker,
        vllm_config: Any,
        core: Any,
        manager: Any,
        file_bytes: int | None,
    ) -> None:
        """`file_bytes` is given if the weights are named by their files."""
        self._tracker = tracker
        self._config = vllm_config
        self._core = core
        self._file_bytes = file_bytes
        super().__init__(tracker.session.namespace, tracker.change_namespace)
        compat.after(manager, "reset_prefix_cache", self._device_was_reset)
        if core is not None:
            compat.after(core, "resume_scheduler", lambda _: self._check_later())
            self._watch_calls(core)

    def external_reset(self) -> None:
        """Sleep and pause make one too. A user's own asks that nothing stored so far be used."""
        if compat.is_clearing_for_a_pause():
            self._check_later()
        elif not self._is_unused:
            self._stop_sharing("the cache was reset")

    @property
    def is_paused(self) -> bool:
        return self._core is not None and bool(self._core.is_scheduler_paused())

    def _device_was_reset(self, succeeded: bool) -> None:
        """Whoever writes weights by other means must do this, for vLLM's own cache."""
        if succeeded:
            for state in self._tracker.requests.values():
                self._tracker.preempt(state)  # no step says so until the engine has resumed
            self.device_is_empty()
        if self._checksum is not None or self._config.weight_transfer_config is not None:
            self._check_later()
        if self._check_is_due and not self.is_paused:
            self._check(None)  # now, so that no request waits for it

    def _watch_calls(self, core: Any) -> None:
        call = core.collective_rpc

        def watched(method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
            if method in _READ_ONLY:
                return call(method, timeout, args, kwargs)
            self._check_is_due = self._may_be_written = True
            started = time.time()
            result = call(method, timeout, args, kwargs)
            path = (kwargs or {}).get("weights_path") if method == "reload_weights" else None
            if path and not args and len(kwargs) == 1 and self._file_bytes is not None:
                self._check(weights.of_reloaded(path, self._file_bytes, started))
            return result

        core.collective_rpc = watched

    @property
    def _has_experts_elsewhere(self) -> bool:
        config = self._config
        return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)

    def _read(self) -> str | None:
        if self._core is None:
            return None
        return checksum.of_all_ranks(self._core.model_executor.collective_rpc(checksum_of))
