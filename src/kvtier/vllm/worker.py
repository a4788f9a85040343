"""The connector in a worker: starts the copies that the scheduler orders, and reports them."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvtier.device.shard import Shard
from kvtier.protocol import SKIP, Store
from kvtier.vllm import devices
from kvtier.vllm.metadata import Orders, Receipts
from kvtier.vllm.shard import hello_of, layout_of


class WorkerSide:
    def __init__(
        self,
        socket: str,
        vllm_config: Any,
        kv_cache_config: Any,
        kv_caches: dict[str, torch.Tensor],
    ) -> None:
        layout = layout_of(kv_cache_config, kv_caches)
        hello = hello_of(vllm_config, kv_cache_config, kv_caches, layout)
        place = next((view.device for view in kv_caches.values()), torch.device("cpu"))
        device = devices.device_for(place, [pages for group in layout.groups for pages in group])
        self._tensors = kv_caches  # the lanes have only their addresses
        self._shard = Shard(socket, hello, layout, device)
        self._next_stores: list[Store] = []
        self._loading: dict[int, str] = {}
        self._keep_partial_loads = False
        self._invalid_blocks: set[int] = set()
        self._receipts = Receipts()

    def begin_step(self, orders: Orders) -> None:
        """Stores wait for the next step's start. Only then has every runner queued all that
        writes their blocks: a draft model runs after `wait_for_save` in some."""
        self._loading |= {load.job: request for request, load in orders.loads.items()}
        self._keep_partial_loads = orders.keep_partial_loads
        self._shard.start([*orders.loads.values(), *self._next_stores])
        self._next_stores = orders.stores

    def take_results(self) -> Any:
        results = KVConnectorTransferResults()
        for job in self._shard.take_finished():
            number = job.transfer.job
            if isinstance(job.transfer, Store):
                self._receipts.ended[number] += 1
                self._receipts.failed.update([number] if job.missing else [])
                continue
            request = self._loading.pop(number)
            results.finished_recving.add(request)
            if self._keep_partial_loads:
                self._invalid_blocks.update(b for piece in job.missing for b in piece.blocks)
            elif job.missing:
                results.failed_recving.add(request)
        return results

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks - {SKIP}, set()
        return blocks

    def take_receipts(self) -> Receipts | None:
        if not self._receipts.ended:
            return None
        receipts, self._receipts = self._receipts, Receipts()
        return receipts

    def close(self) -> None:
        self._shard.stop()
