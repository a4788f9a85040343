"""What happened, for metrics and `kvtier explain`. All of it is bounded; none of it is text."""

import re
from collections import Counter, OrderedDict, deque
from typing import TypeVar

from kvtier.core.index.entry import Entry
from kvtier.core.index.index import Index
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.stats.histogram import Durations
from kvtier.core.stats.losses import Losses
from kvtier.core.stats.sizing import Sizing
from kvtier.core.stats.tenants import TenantTotals
from kvtier.protocol import MAX_CONNECTIONS, TIERS, Lookup
from kvtier.protocol.status import EngineTotals, RequestTrace

RECENT_REQUESTS = 4096
_REMEMBERED_KEYS = 32768
_ROUTES = "chatcmpl-|cmpl-|resp_|generate-tokens-"

Key = TypeVar("Key")
Value = TypeVar("Value")


class Stats(IndexListener):
    def __init__(self, sizing: Sizing, index: Index) -> None:
        self.sizing = sizing
        self.engines: OrderedDict[str, EngineTotals] = OrderedDict()
        self.tenants = TenantTotals(index)
        self.latencies = {
            "lookup": {tier: Durations() for tier in (*TIERS, "none")},
            "wait": {tier: Durations() for tier in TIERS},
            "load": {tier: Durations() for tier in TIERS},
        }
        self.hints = Counter(retained=0, cut_short=0, released=0, warmed=0, unknown=0)
        self.missed = Counter(dict.fromkeys(map(str, Reason), 0))
        self.prefetches = Counter(on_time=0, late=0, wasted=0)
        self.failed = Counter(load=0, store=0)
        self.promoted = 0
        self.traces: deque[RequestTrace] = deque(maxlen=RECENT_REQUESTS)
        self._losses = Losses()
        self._namespaces: OrderedDict[bytes, dict[str, str]] = OrderedDict()
        self._openings: OrderedDict[bytes, int] = OrderedDict()  # and their prompts' tokens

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

    def note_prompt(self, lookup: Lookup, namespace: dict[str, str]) -> tuple[list[str], int]:
        """The fields that differed when its tenant last sent a prompt that began like this.

        Or, if only other tenants have, how long the latest of theirs was.
        """
        if not lookup.fingerprint:
            return [], 0
        key = lookup.fingerprint + lookup.tenant
        earlier, others = self._namespaces.get(key), self._openings.get(lookup.fingerprint, 0)
        _remember(self._namespaces, key, namespace, _REMEMBERED_KEYS)
        _remember(self._openings, lookup.fingerprint, lookup.prompt_tokens, _REMEMBERED_KEYS)
        if earlier is None:
            return [], others
        return differing_fields(earlier, namespace), 0

    def explain(self, request_id: str) -> list[RequestTrace]:
        # vLLM wraps the client's id in a sample's number, a route's name, a part's and a nonce.
        pattern = re.compile(
            rf"(\d+_)?({_ROUTES})?{re.escape(request_id)}([-_]\d+)?(-[0-9a-f]{{8}})?"
        )
        return [trace for trace in self.traces if pattern.fullmatch(trace.request_id)]


def differing_fields(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [] if one is other else sorted({name for name, _ in one.items() ^ other.items()})


def _remember(memory: OrderedDict[Key, Value], key: Key, value: Value, limit: int) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > limit:
        memory.popitem(last=False)
