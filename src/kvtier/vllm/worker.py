"""The connector in a worker: starts the copies that the scheduler orders, and reports them."""

import functools
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvtier.engine.copiers import devices
from kvtier.engine.lane import Job
from kvtier.engine.shard import open_shard
from kvtier.engine.transfer import Store
from kvtier.protocol import SKIP
from kvtier.settings import Settings
from kvtier.vllm.metadata import Orders, Receipts
from kvtier.vllm.shard import hello_of, layout_of


class WorkerSide:
    def __init__(
        self,
        settings: Settings,
        vllm_config: Any,
        kv_cache_config: Any,
        kv_caches: dict[str, torch.Tensor],
    ) -> None:
        layout = layout_of(kv_cache_config, kv_caches)
        hello = hello_of(vllm_config, kv_cache_config, kv_caches, layout)
        place = next((view.device for view in kv_caches.values()), torch.device("cpu"))
        device = functools.partial(devices.device_for, place)
        assert settings.socket is not None
        self._tensors = kv_caches  # the lanes have only their addresses
        self._shard = open_shard(
            settings.socket, hello, layout, device, settings.copy_path, settings.timeout
        )
        self._next_stores: list[Store] = []
        self._loading: dict[int, str] = {}
        self._keep_partial_loads = False
        self._invalid_blocks: set[int] = set()
        self._hung_requests: list[str] = []
        self._stuck_blocks: list[int] = []
        self._receipts = Receipts()

    def begin_serving(self) -> None:
        self._shard.begin_serving()

    def begin_step(self, orders: Orders) -> None:
        """Stores wait for the next step's start. Only then has every runner queued all that
        writes their blocks: a draft model runs after `wait_for_save` in some."""
        self._loading |= {load.job: request for request, load in orders.loads.items()}
        self._keep_partial_loads = orders.keep_partial_loads
        self._shard.start([*orders.loads.values(), *self._next_stores])
        self._next_stores = orders.stores

    def take_results(self) -> Any:
        results = KVConnectorTransferResults()
        # A poll's results can overtake the receipts, which must hold a hung load's blocks first.
        if not self._receipts.stuck:
            results.finished_recving.update(self._hung_requests)
            results.failed_recving.update(self._hung_requests)
            self._hung_requests.clear()
        for job in self._shard.take_finished():
            if isinstance(job.transfer, Store):
                self._receipts.ended[job.transfer.job] += 1
                self._receipts.failed.update([job.transfer.job] if job.missing else [])
            else:
                self._end_load(job, results)
        return results

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks - {SKIP}, set()
        return blocks

    def take_receipts(self) -> Receipts | None:
        if self._stuck_blocks and not self._shard.load_hung:
            self._receipts.unstuck, self._stuck_blocks = self._stuck_blocks, []
        if not (self._receipts.ended or self._receipts.stuck or self._receipts.unstuck):
            return None
        receipts, self._receipts = self._receipts, Receipts()
        return receipts

    def close(self) -> None:
        self._shard.stop()

    def _end_load(self, job: Job, results: Any) -> None:
        request = self._loading.pop(job.transfer.job)
        if job.stuck:  # it fails whole: after a partial load, vLLM computes into the same blocks
            self._hung_requests.append(request)
            self._stuck_blocks += job.stuck
            self._receipts.stuck += job.stuck
            return
        results.finished_recving.add(request)
        if self._keep_partial_loads:
            self._invalid_blocks.update(b for piece in job.missing for b in piece.blocks)
        elif job.missing:
            results.failed_recving.add(request)
