"""Prompt tokens by their true source, in vLLM's own log and metrics."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvtier.protocol import REUSED, SOURCES, Source

_VLLM_SOURCES = {
    "ram": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
    "remote": CacheHitSource.EXTERNAL_UNSPECIFIED,
    "handoff": CacheHitSource.P2P,
}


def as_vllm_sources(tokens: dict[Source, int]) -> dict[Any, int]:
    return {_VLLM_SOURCES[source]: count for source, count in tokens.items()}


class ConnectorStats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, str | int]:
        tokens = {source: self.data.get(source, 0) for source in SOURCES}
        reused = sum(tokens[source] for source in REUSED)
        return {"kvtier_reuse": f"{reused / max(1, sum(tokens.values())):.1%}", **tokens}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        counter = self._counter_cls(
            name="vllm:kvtier_prompt_tokens",
            documentation="Prompt tokens by source. Hand-off is not reuse.",
            labelnames=[*self._labelnames, "source"],
        )
        self._counters = {
            (engine, source): counter.labels(*labels, source)
            for engine, labels in self.per_engine_labelvalues.items()
            for source in SOURCES
        }

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for source, tokens in transfer_stats_data.items():
            self._counters[engine_idx, source].inc(tokens)
