"""What an engine's scheduler and its workers tell each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtier.engine.transfer import Load, Store


@dataclass
class Orders(KVConnectorMetadata):
    loads: dict[str, Load]  # by request
    stores: list[Store]  # of what this step computes, at the latest
    keep_partial_loads: bool  # vLLM can, but only with one group of full attention


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    ended: Counter[int] = field(default_factory=Counter)  # store -> how many workers
    failed: set[int] = field(default_factory=set)
    stuck: list[int] = field(default_factory=list)  # the blocks of loads that have hung
    unstuck: list[int] = field(default_factory=list)  # and of those that have since ended

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(
            self.ended + other.ended,
            self.failed | other.failed,
            self.stuck + other.stuck,
            self.unstuck + other.unstuck,
        )


def engine_id(vllm_config: Any) -> str:
    """The same in a scheduler and its workers, and another even if users repeat `engine_id`."""
    given = vllm_config.kv_transfer_config.engine_id
    return f"{vllm_config.instance_id}/{given[:200]}"
