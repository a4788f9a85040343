"""What happened, for metrics and `kvtier explain`. All of it is bounded; none of it is text."""

import re
from collections import Counter, OrderedDict, deque
from typing import TypeVar

from kvtier.core.index.entry import Entry
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.stats.losses import Losses
from kvtier.core.stats.sizing import Sizing
from kvtier.protocol import MAX_CONNECTIONS
from kvtier.protocol.status import EngineTotals, RequestTrace

RECENT_REQUESTS = 4096
_REMEMBERED_KEYS = 32768

Key = TypeVar("Key")
Value = TypeVar("Value")


class Stats(IndexListener):
    def __init__(self, sizing: Sizing) -> None:
        self.sizing = sizing
        self.engines: OrderedDict[str, EngineTotals] = OrderedDict()
        self.missed = Counter(dict.fromkeys(map(str, Reason), 0))
        self.prefetches = Counter(on_time=0, late=0, wasted=0)
        self.failed = Counter(load=0, store=0)
        self.promoted = 0
        self.traces: deque[RequestTrace] = deque(maxlen=RECENT_REQUESTS)
        self._losses = Losses()
        self._namespaces: OrderedDict[bytes, dict[str, str]] = OrderedDict()

    def of_engine(self, name: str) -> EngineTotals:
        totals = self.engines.get(name) or EngineTotals()
        _remember(self.engines, name, totals, MAX_CONNECTIONS)
        return totals

    def removed(self, entry: Entry, mask: int, level: int, reason: Reason) -> None:
        if mask & ~(entry.ram | entry.disk):
            self._losses.note(entry.prefix_hash, reason)

    def delayed(self, entry: Entry, mask: int, reason: Reason) -> None:
        if mask & ~entry.ram:
            self._losses.note(entry.prefix_hash, reason)

    def why_gone(self, prefix_hash: bytes) -> Reason | None:
        return self._losses.why(prefix_hash)

    def note_namespace(self, fingerprint: bytes, namespace: dict[str, str]) -> list[str]:
        """The fields that differed when this prompt last came."""
        if not fingerprint:
            return []
        earlier = self._namespaces.get(fingerprint, namespace)
        _remember(self._namespaces, fingerprint, namespace, _REMEMBERED_KEYS)
        return differing_fields(earlier, namespace)

    def explain(self, request_id: str) -> list[RequestTrace]:
        # vLLM wraps the id that the client saw in a sample number, a prompt number and a nonce.
        pattern = re.compile(rf"(\d+_)?{re.escape(request_id)}(-\d+)?(-[0-9a-f]{{8}})?")
        return [trace for trace in self.traces if pattern.fullmatch(trace.request_id)]


def differing_fields(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [] if one is other else sorted({name for name, _ in one.items() ^ other.items()})


def _remember(memory: OrderedDict[Key, Value], key: Key, value: Value, limit: int) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > limit:
        memory.popitem(last=False)
