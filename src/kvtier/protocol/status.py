"""The server's state, as `status`, `explain` and the metrics show it. The fields are public.

Those that an earlier release lacks have defaults, so that its status can be read too.
"""

from typing import Any

from msgspec import Struct, field

from kvtier.protocol.messages import SOURCES


class RamStatus(Struct):
    used_bytes: int
    capacity_bytes: int
    chunks: int
    evictions: int


class QueueStatus(Struct, kw_only=True):
    """One disk, or the remote store."""

    name: str
    up: bool
    depth: int
    read_bytes: int
    written_bytes: int
    read_bytes_per_second: int
    errors: dict[str, int]
    shed: dict[str, int] = {}
    last_error: str


class DiskQueueStatus(QueueStatus, kw_only=True):
    direct: bool


class DiskStatus(RamStatus):
    pending_writes: int
    queues: list[DiskQueueStatus]
    recovering: bool = False


class RemoteStatus(Struct):
    pending_writes: int
    queues: list[QueueStatus]


class Tiers(Struct, omit_defaults=True):
    ram: RamStatus
    disk: DiskStatus | None = None
    remote: RemoteStatus | None = None

    @property
    def local(self) -> dict[str, RamStatus]:
        """Those whose contents the server knows."""
        return {"ram": self.ram, "disk": self.disk} if self.disk else {"ram": self.ram}

    @property
    def lower(self) -> dict[str, DiskStatus | RemoteStatus]:
        tiers: dict[str, DiskStatus | RemoteStatus | None] = {
            "disk": self.disk,
            "remote": self.remote,
        }
        return {name: tier for name, tier in tiers.items() if tier is not None}

    @property
    def queues(self) -> list[QueueStatus]:
        return [queue for tier in self.lower.values() for queue in tier.queues]


class EngineStatus(Struct):
    name: str
    model: str
    role: str
    ready: bool
    shards: int
    chunk_tokens: int | None
    chunk_bytes: int
    fits: bool
    namespace: dict[str, str]
    differs_from: dict[str, list[str]]
    trouble: str = ""


class EngineTotals(Struct):
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    requests: int = 0
    stall_seconds: float = 0.0
    saved_seconds: float = 0.0  # of prefill


class TenantStatus(Struct):
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    requests: int = 0
    used_bytes: dict[str, int] = {}  # by tier
    retained_bytes: int = 0
    share_bytes: dict[str, int] = {}  # its fair share of each tier, or its quota if that is less


class Histogram(Struct):
    count: int = 0
    seconds: float = 0.0  # their sum
    buckets: dict[str, int] = {}  # how many took at most so many seconds


class LoopStatus(Struct):
    """A step is one turn of the server's loop. Whatever arrives during one has to wait for it."""

    steps: int = 0
    busy_seconds: float = 0.0
    longest_seconds: float = 0.0
    buckets: dict[str, int] = {}  # how many steps took at most so many seconds


class Status(Struct):
    version: str
    pid: int
    uptime_seconds: float
    settings: dict[str, Any]
    tiers: Tiers
    engines: list[EngineStatus]
    accounts: dict[str, EngineTotals]  # by name, also of engines that have gone
    missed_tokens: dict[str, int]
    prefetches: dict[str, int]
    promotions: int
    failed_transfers: dict[str, int]
    tickets: int
    handoffs: int
    pins: int
    sizing: dict[str, dict[str, float]]
    loop: LoopStatus = field(default_factory=LoopStatus)
    tenants: dict[str, TenantStatus] = {}  # by id; all but a hundred are under "other"
    latencies: dict[str, dict[str, Histogram]] = {}  # lookup, wait and load, by tier
    hints: dict[str, int] = {}


class RequestTrace(Struct):
    """One request on one engine."""

    request_id: str
    engine: str
    prompt_tokens: int
    tokens: dict[str, int] = {}
    missed: dict[str, int] = {}
    differing_fields: list[str] = []
    timeline: dict[str, float] = {}  # seconds since arrival
    diverges_at: int | None = None  # the tokens that it is known to share with a stored prompt
    tenant: str = ""


class Explanation(Struct):
    id: str
    engines: list[RequestTrace]
