"""The connector in a worker: starts the copies that the scheduler orders, and reports them."""

import functools
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvtier.engine.copiers import devices
from kvtier.engine.transfer import Store
from kvtier.engine.worker.delegate import Delegate
from kvtier.engine.worker.lane import LaneJob
from kvtier.engine.worker.shard import open_shard
from kvtier.protocol import SKIP
from kvtier.settings import Settings
from kvtier.vllm.machines import place_of_worker
from kvtier.vllm.metadata import ConnectorMetadata, WorkerMetadata, engine_id
from kvtier.vllm.worker.tensors import hello_of, layout_of


class WorkerSide:
    def __init__(
        self,
        settings: Settings,
        vllm_config: Any,
        kv_cache_config: Any,
        kv_caches: dict[str, torch.Tensor],
    ) -> None:
        machine, machines, shards = place_of_worker(vllm_config.parallel_config)
        engine = engine_id(vllm_config) + (f"/{machine}" if machines > 1 else "")
        layout = layout_of(kv_cache_config, kv_caches)
        hello = hello_of(engine, vllm_config, kv_cache_config, kv_caches, layout)
        place = next((view.device for view in kv_caches.values()), torch.device("cpu"))
        device = functools.partial(devices.device_for, place)
        assert settings.socket is not None
        self._tensors = kv_caches  # the lanes have only their addresses
        self._shard = open_shard(
            settings.socket, hello, layout, device, settings.copy_path, settings.timeout
        )
        self._delegate = None
        if machines > 1 and hello.shard == shards[0]:
            self._delegate = Delegate(settings.socket, engine, machine, len(shards))
        self._next_stores: list[Store] = []
        self._loading: dict[int, str] = {}
        self._keep_partial_loads = False
        self._invalid_blocks: set[int] = set()
        self._hung_requests: list[str] = []
        self._stuck_blocks: list[int] = []
        self._unreported = WorkerMetadata()

    def begin_serving(self) -> None:
        self._shard.begin_serving()

    def begin_step(self, metadata: ConnectorMetadata) -> None:
        """Stores wait for the next step's start. Only then has every runner queued all that
        writes their blocks: a draft model runs after `wait_for_save` in some."""
        if self._delegate and metadata.orders:
            self._delegate.forward(metadata.orders)
        self._loading |= {load.job: request for request, load in metadata.loads.items()}
        self._keep_partial_loads = metadata.keep_partial_loads
        self._shard.start([*metadata.loads.values(), *self._next_stores])
        self._next_stores = metadata.stores
        if metadata.idle:
            self._shard.wait_for_a_job()

    def take_results(self) -> Any:
        results = KVConnectorTransferResults()
        # A poll's results can overtake the metadata, which must hold a hung load's blocks first.
        if not self._unreported.stuck_blocks:
            results.finished_recving.update(self._hung_requests)
            results.failed_recving.update(self._hung_requests)
            self._hung_requests.clear()
        for job in self._shard.take_finished():
            if isinstance(job.transfer, Store):
                self._unreported.ended_stores[job.transfer.job] += 1
            else:
                self._end_load(job, results)
        return results

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks - {SKIP}, set()
        return blocks

    def take_metadata(self) -> WorkerMetadata | None:
        if self._stuck_blocks and not self._shard.load_hung:
            self._unreported.unstuck_blocks, self._stuck_blocks = self._stuck_blocks, []
        metadata = self._unreported
        if self._delegate and (report := self._delegate.report()):
            metadata.reports.append(report)
        if metadata == WorkerMetadata():
            return None
        self._unreported = WorkerMetadata()
        return metadata

    def close(self) -> None:
        self._shard.stop()
        if self._delegate:
            self._delegate.close()

    def _end_load(self, job: LaneJob, results: Any) -> None:
        request = self._loading.pop(job.transfer.job)
        if job.stuck:  # it fails whole: after a partial load, vLLM computes into the same blocks
            self._hung_requests.append(request)
            self._stuck_blocks += job.stuck
            self._unreported.stuck_blocks += job.stuck
            return
        results.finished_recving.add(request)
        if self._keep_partial_loads:
            for chunk in job.missing:
                self._invalid_blocks.update(chunk.blocks)
        elif job.missing:
            results.failed_recving.add(request)
