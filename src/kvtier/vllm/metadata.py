"""What an engine's scheduler and its workers tell each other, through vLLM."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtier.engine.relay import Orders, Report
from kvtier.engine.transfer import Load, Store

_DRAWN_ID = re.compile("^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_ROLES = {"kv_producer": "-prefill", "kv_consumer": "-decode"}


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    loads: dict[str, Load]  # by request
    stores: list[Store]  # of what this step computes, at the latest
    keep_partial_loads: bool  # vLLM can, but only with one group of full attention
    idle: bool  # nothing is computed until a transfer ends
    orders: Orders | None = None  # if the engine spans machines


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    ended_stores: Counter[int] = field(default_factory=Counter)  # job -> how many workers
    stuck_blocks: list[int] = field(default_factory=list)  # of loads that have hung
    unstuck_blocks: list[int] = field(default_factory=list)  # and of those that have since ended
    reports: list[Report] = field(default_factory=list)

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            self.ended_stores + other.ended_stores,
            self.stuck_blocks + other.stuck_blocks,
            self.unstuck_blocks + other.unstuck_blocks,
            self.reports + other.reports,
        )


def engine_name(vllm_config: Any) -> str:
    """The same after a restart: the model's name stands in for an id that vLLM has drawn."""
    model = str(vllm_config.model_config.served_model_name)[:200]
    transfer = vllm_config.kv_transfer_config
    stable = model + _ROLES.get(transfer.kv_role, "")
    return _DRAWN_ID.sub(lambda _: stable, transfer.engine_id)[:500]


def engine_id(vllm_config: Any) -> str:
    """The same in a scheduler and its workers, and another even if users repeat `engine_id`."""
    given = vllm_config.kv_transfer_config.engine_id
    return f"{vllm_config.instance_id}/{given[:200]}"
