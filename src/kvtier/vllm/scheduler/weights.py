"""Keeps the namespace true to the weights, through sleep, pauses and updates.

vLLM tells a connector of no update. So after anything that could be one, or could follow one, the
workers' weights are checksummed before the engine computes again.
"""

import logging
import time
from typing import Any

from kvtier.engine.identity import weights
from kvtier.engine.identity.namespace import new_epoch, readable
from kvtier.engine.scheduler.tracker import RequestTracker
from kvtier.vllm import compat
from kvtier.vllm.worker.weights import checksum_of

log = logging.getLogger(__name__)

# vLLM makes these calls itself, some for every health check.
_READ_ONLY = (
    *("has_incomplete_weight_update", "compute_weight_checksums", "synchronize_device"),
    *("get_model_inspection", "release_late_interaction_query_cache"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
)


class WeightWatch:
    def __init__(
        self, tracker: RequestTracker, vllm_config: Any, core: Any, manager: Any, files: int | None
    ) -> None:
        """`files`: the bytes of the weights' files, if they are named by those."""
        self._tracker = tracker
        self._config = vllm_config
        self._core = core
        self._file_bytes = files
        self._namespace = tracker.session.namespace
        self._checksum = self._read()
        self._names = {self._checksum: self._namespace["weights"]}  # by checksum
        self._epoch: str | None = None  # set while the engine's KV is for itself alone
        self._is_due = False
        self._was_called = False  # since the last check, something may have run in the workers
        self._is_unused = False  # the weights are new, and have computed nothing
        self._device_has_kv = False
        self._device_has_old_kv = False
        compat.after(manager, "reset_prefix_cache", self._device_was_reset)
        if core is not None:
            compat.after(core, "resume_scheduler", lambda _: self._suspect())
            self._watch_calls(core)

    def in_use(self) -> None:
        """Call before a load is planned or a token computed. The weights are in place by then."""
        if self._is_due:
            self._compare(None)
        self._is_unused = False
        self._device_has_kv = self._config.cache_config.enable_prefix_caching

    def external_reset(self) -> None:
        """Sleep and pause make one too. A user's own asks that nothing stored so far be used."""
        if compat.is_clearing_for_a_pause():
            self._suspect()
        elif not self._is_unused:
            self._go_private("the cache was reset")

    @property
    def _is_paused(self) -> bool:
        return self._core is not None and bool(self._core.is_scheduler_paused())

    def _suspect(self) -> None:
        self._is_due = True
        self._was_called |= self._checksum is None

    def _device_was_reset(self, succeeded: bool) -> None:
        """Whoever writes weights by other means must do this, for vLLM's own cache."""
        if succeeded:
            self._device_has_kv = False
            for state in self._tracker.requests.values():
                self._tracker.preempt(state)  # no step says so until the engine has resumed
            if self._device_has_old_kv:
                self._device_has_old_kv, self._is_unused = False, True
                self._publish()
        if self._checksum is not None or self._config.weight_transfer_config is not None:
            self._suspect()
        if self._is_due and not self._is_paused:
            self._compare(None)  # now, so that no request waits for it

    def _watch_calls(self, core: Any) -> None:
        call = core.collective_rpc

        def watched(method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
            if method in _READ_ONLY:
                return call(method, timeout, args, kwargs)
            self._is_due = self._was_called = True
            started = time.time()
            result = call(method, timeout, args, kwargs)
            path = (kwargs or {}).get("weights_path") if method == "reload_weights" else None
            if path and not args and len(kwargs) == 1 and self._file_bytes is not None:
                self._compare(weights.of_reloaded(path, self._file_bytes, started))
            return result

        core.collective_rpc = watched

    def _compare(self, name_of_files: str | None) -> None:
        """Named by their files, new weights share KV with an engine that started on them."""
        before, was_called = self._checksum, self._was_called
        self._checksum, self._is_due, self._was_called = self._read(), False, False
        now, name = self._checksum, self._names[before]
        if now is None:
            self._names[None] = name
            if was_called or before is not None:
                self._go_private("the weights may have changed, and cannot be read")
            return
        if name_of_files:
            self._names[now] = name_of_files
        elif now != before and self._has_experts_elsewhere:
            # This rank's part may be as it once was, and the others' not.
            self._names[now] = f"in memory, {readable(f'{name}, then {now}')}"
        if self._names.setdefault(now, f"in memory, {now}") != name or before is None:
            log.info("kvtier: the weights have changed, and KV is now shared under their name")
            self._epoch, self._is_unused = None, True
            self._device_has_old_kv |= self._device_has_kv
            self._publish()
        elif was_called and not name_of_files and self._has_experts_elsewhere:
            self._go_private("the experts of other data-parallel ranks may have changed")

    @property
    def _has_experts_elsewhere(self) -> bool:
        config = self._config
        return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)

    def _read(self) -> str | None:
        if self._core is None:
            return None
        checksums = self._core.model_executor.collective_rpc(checksum_of)
        return None if None in checksums else readable(" ".join(checksums))

    def _go_private(self, why: str) -> None:
        log.warning("kvtier: %s, so this engine shares no KV until it gets new weights", why)
        self._epoch = new_epoch()
        self._publish()

    def _publish(self) -> None:
        namespace = self._namespace | {"weights": self._names[self._checksum]}
        if self._device_has_old_kv:
            log.warning("kvtier: this engine shares no KV until its prefix cache has been reset")
        if self._epoch or self._device_has_old_kv:
            namespace["epoch"] = self._epoch or new_epoch()
        self._tracker.change_namespace(namespace)
