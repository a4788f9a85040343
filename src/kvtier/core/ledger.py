"""What happened, for metrics and `kvtier explain`. All of it is bounded; none of it is text."""

import re
from collections import Counter, OrderedDict, deque
from enum import StrEnum
from typing import TypeVar

from msgspec import Struct, field

from kvtier.protocol import SOURCES
from kvtier.protocol.keys import HASH_BYTES

RECENT_REQUESTS = 4096
_REMEMBERED_KEYS = 32768
_REMEMBERED_ENGINES = 256

Key = TypeVar("Key")
Value = TypeVar("Value")


class Reason(StrEnum):
    NEVER_STORED = "never stored"
    EVICTED = "evicted"
    CLEARED = "cleared"
    LATE = "too late"
    CHEAPER = "cheaper to recompute"
    CHECKSUM = "failed its checksum"
    NAMESPACE = "another namespace"


class Story(Struct):
    """One request on one engine."""

    request_id: str
    engine: str
    prompt_tokens: int
    tokens: dict[str, int] = {}
    missed: dict[str, int] = {}
    differing_fields: list[str] = []
    timeline: dict[str, float] = {}  # seconds since arrival


class Account(Struct):
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    requests: int = 0
    stall_seconds: float = 0.0


class Ledger:
    def __init__(self) -> None:
        self.accounts: OrderedDict[str, Account] = OrderedDict()
        self.missed = Counter(dict.fromkeys(map(str, Reason), 0))
        self.prefetches = Counter(on_time=0, late=0, wasted=0)
        self.evictions = Counter(ram=0, disk=0)
        self.failed = Counter(load=0, store=0)
        self.promoted = 0
        self.stories: deque[Story] = deque(maxlen=RECENT_REQUESTS)
        self.removed: list[bytes] = []  # links that left this node since engines were last told
        self._gone: OrderedDict[bytes, Reason] = OrderedDict()
        self._namespaces: OrderedDict[bytes, dict[str, str]] = OrderedDict()

    def account(self, engine: str) -> Account:
        account = self.accounts.get(engine) or Account()
        _remember(self.accounts, engine, account, _REMEMBERED_ENGINES)
        return account

    def note_gone(self, key: bytes, reason: Reason) -> None:
        self.removed.append(key[:HASH_BYTES])
        _remember(self._gone, key[:HASH_BYTES], reason, _REMEMBERED_KEYS)

    def why_gone(self, prefix_hash: bytes) -> Reason | None:
        return self._gone.get(prefix_hash[:HASH_BYTES])

    def note_namespace(self, fingerprint: bytes, namespace: dict[str, str]) -> list[str]:
        """The fields that differed when this prompt last came."""
        if not fingerprint:
            return []
        earlier = self._namespaces.get(fingerprint, namespace)
        _remember(self._namespaces, fingerprint, namespace, _REMEMBERED_KEYS)
        return differing_fields(earlier, namespace)

    def explain(self, request_id: str) -> list[Story]:
        # vLLM wraps the id that the client saw in a sample number, a prompt number and a nonce.
        pattern = re.compile(rf"(\d+_)?{re.escape(request_id)}(-\d+)?(-[0-9a-f]{{8}})?")
        return [story for story in self.stories if pattern.fullmatch(story.request_id)]


def differing_fields(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [] if one is other else sorted({name for name, _ in one.items() ^ other.items()})


def _remember(memory: OrderedDict[Key, Value], key: Key, value: Value, limit: int) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > limit:
        memory.popitem(last=False)
