"""Turns the settings into disks, and into the cache's configuration."""

import logging
import os

from msgspec.structs import asdict

from kvtier.backends.base import RemoteBackend
from kvtier.backends.disk import Disk
from kvtier.backends.folder import DiskInUseError
from kvtier.backends.pool import SEGMENT_BYTES
from kvtier.core.config import Config, Limits, Quotas
from kvtier.errors import UserError
from kvtier.settings import Settings
from kvtier.settings.quotas import parse_quotas

log = logging.getLogger(__name__)

SHARE_OF_FREE_SPACE = 1 / 2


def open_disks(settings: Settings, gid: int) -> list[Disk]:
    disks, errors = [], []
    exact_ages = settings.max_age is not None
    for directory in settings.disk:
        try:
            disks.append(
                Disk(directory, settings.disk_direct, settings.disk_bandwidth, gid, exact_ages)
            )
        except DiskInUseError:
            raise
        except UserError as error:
            errors.append(error)
    if errors and not disks:
        raise errors[0]
    for failure in errors:
        log.warning("Going on with the other disks. %s", failure)
    return disks


def free_space(disks: list[Disk]) -> int:
    systems = {os.stat(disk.name).st_dev: os.statvfs(disk.name) for disk in disks}
    return sum(system.f_bavail * system.f_frsize for system in systems.values())


def limits_of(settings: Settings, free_bytes: int) -> Limits:
    # Our own files count as free, so that the quota is the same after a restart.
    share = SHARE_OF_FREE_SPACE if settings.disk and not settings.disk_size else 0
    return Limits(
        disk_bytes=settings.disk_size or int(share * free_bytes),
        recovered_share=share,
        disk_write_budget=settings.disk_write_budget,
        ram_quotas=Quotas(parse_quotas(settings.ram_quota)),
        disk_quotas=Quotas(parse_quotas(settings.disk_quota)),
        retain_quotas=Quotas(parse_quotas(settings.retain_quota)),
    )


def config_of(
    settings: Settings, limits: Limits, pool_bytes: int, disks: int, remote: RemoteBackend | None
) -> Config:
    return Config(
        **asdict(limits),
        pool_bytes=pool_bytes,
        segment_bytes=SEGMENT_BYTES,
        disks=disks,
        disk_placement=settings.disk_placement,
        remote_ttl=settings.remote_ttl if remote else None,
        remote_small_reads=remote.small_reads if remote else 0,
        chunk_size=settings.chunk_size,
        policy=settings.eviction_policy,
        timeout=settings.timeout,
        max_age=settings.max_age,
        write_back=settings.write_back,
    )
