"""The settings that bear on the cache's decisions."""

from msgspec import Struct


class Config(Struct, frozen=True, kw_only=True):
    pool_bytes: int
    segment_bytes: int
    disks: int = 0
    disk_bytes: int = 0
    # The share of the recovered bytes that is added to the quota. A quota that was taken from the
    # free space needs it, or it would shrink with each restart.
    recovered_share: float = 0.0
    disk_placement: str = "stripe"
    disk_write_budget: int | None = None
    remote_ttl: float | None = None  # None without a remote
    chunk_size: int = 256
    policy: str = "reuse"
    timeout: float = 5.0
