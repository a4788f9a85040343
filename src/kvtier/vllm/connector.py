"""vLLM's hooks, passed on to the scheduler's side or a worker's."""

import json
import logging
import re
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from kvtier.engine.autostart import with_socket
from kvtier.engine.embedded import EmbeddedServer, unapplied_limits
from kvtier.settings import Settings, describe
from kvtier.vllm import compat, stats, support
from kvtier.vllm.metadata import ConnectorMetadata, WorkerMetadata
from kvtier.vllm.scheduler.side import SchedulerSide
from kvtier.vllm.settings import set_up_of
from kvtier.vllm.worker.side import WorkerSide

log = logging.getLogger(__name__)


class KVTierConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps KV in a kvtier server. `kv_connector_extra_config` takes any of kvtier's settings."""

    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        support.check_engine(vllm_config)
        own = vllm_config.kv_transfer_config
        outer = compat.enclosing_config()
        self._alone = outer is None or len(outer.kv_connector_extra_config["connectors"]) == 1
        (outer or own).kv_load_failure_policy = "recompute"  # a cache never fails a request
        launch = re.sub(r"_dp\d+$", "", own.engine_id)  # data-parallel ranks share a server
        found = set_up_of(vllm_config, outer)
        self._settings = with_socket(found.settings, launch)
        self._embedded = EmbeddedServer(self._settings) if self._settings.autostart else None
        if role == KVConnectorRole.SCHEDULER and not self._embedded:
            _log_settings(self._settings)
        if role == KVConnectorRole.SCHEDULER:
            is_first = not vllm_config.parallel_config.data_parallel_rank_local
            for notice in (found.notes if is_first else []) + unapplied_limits(self._settings):
                log.warning("kvtier: %s", notice)

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.tracker.close()
        if hasattr(self, "_worker"):
            self._worker.close()
        if self._embedded:
            self._embedded.close()

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> stats.ConnectorStats:
        return stats.ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> stats.PromMetrics:
        return stats.PromMetrics(*args)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = SchedulerSide(
            self._settings, self._vllm_config, self._kv_cache_config, kv_cache_manager, self._alone
        )

    @property
    def requires_kv_delivery(self) -> bool:
        """If true, a preempted request's output in flight is computed again."""
        return self._alone and self._kv_transfer_config.kv_role == "kv_producer"

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """It is a sibling's. vLLM's default would refuse it under pipeline parallelism."""

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.plan_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.order_load(request, blocks)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        return stats.as_vllm_sources(self._scheduler.load_sources(request, num_external_tokens))

    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        return self._scheduler.schedule(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.receive(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def get_kv_connector_stats(self) -> stats.ConnectorStats | None:
        if not hasattr(self, "_scheduler"):
            return None
        self._scheduler.tracker.speed.step_done()  # no other hook follows every step
        tokens = self._scheduler.tracker.take_prompt_tokens()
        return stats.ConnectorStats(dict(tokens)) if tokens else None

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.tracker.stores.will_free_blocks

    def reset_cache(self) -> bool:
        self._scheduler.weights.external_reset()
        return True

    # In a worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        support.check_groups(self._kv_cache_config)
        if hasattr(self, "_worker"):
            self._worker.close()
        self._worker = WorkerSide(
            self._settings, self._vllm_config, self._kv_cache_config, kv_caches
        )

    def on_kv_cache_ready(self) -> None:
        """From vLLM 0.35."""
        if hasattr(self, "_worker"):
            self._worker.begin_serving()

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.take_results()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.take_metadata()

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """Copies start when a step is bound, and cover all layers at once."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


def _log_settings(settings: Settings) -> None:
    shown = describe(settings)
    names = ("socket", "weights_id", "copy_path", "prefill_speed")
    ours = {name: shown[name] for name in names if name in shown}
    log.info("kvtier: the connector's settings are %s", json.dumps(ours))


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvtier"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)
