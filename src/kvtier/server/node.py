"""Joins the cache's decisions to real tiers, real connections and a real clock."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any

from kvtier.backends.base import Backend, Runner
from kvtier.backends.disk import Disk, DiskInUseError
from kvtier.backends.pool import SEGMENT_BYTES, Pool, affordable_size
from kvtier.backends.remote import open_remote
from kvtier.core.core import TICK_SECONDS, Cache
from kvtier.core.disks import file_bytes
from kvtier.core.io import ChunkRef, Op, Write
from kvtier.core.storage import Config
from kvtier.errors import UserError
from kvtier.protocol import TIERS, Message
from kvtier.server.recorder import Recorder
from kvtier.settings import Settings

log = logging.getLogger(__name__)

_CLEARS = {"": ("ram", "disk"), "all": TIERS} | {tier: (tier,) for tier in TIERS}
_STUCK_SECONDS = 10.0


class Node:
    def __init__(self, settings: Settings, gid: int = -1) -> None:
        self.settings = settings
        self.started = time.monotonic()
        self.peers: dict[int, Callable[[Message], None]] = {}
        self.last_hang_up: float | None = None
        self._loop = loop = asyncio.get_running_loop()
        self._advancing = False
        self._recorder = Recorder(settings.record) if settings.record else None
        self.remote = None
        if settings.remote:
            self.remote = open_remote(settings.remote, settings.remote_ttl, settings.timeout)
        self.disks = _open_disks(settings, gid)
        self.pool = Pool(affordable_size(settings.ram))
        backends: list[Backend] = [*self.disks, *filter(None, [self.remote])]
        self.runners = [
            Runner(backend, self.pool.view, lambda op: loop.call_soon_threadsafe(self._finish, op))
            for backend in backends
        ]
        files = [(n, ref, age) for n, disk in enumerate(self.disks) for ref, age in disk.scan()]
        config = Config(
            pool_bytes=self.pool.size,
            segment_bytes=SEGMENT_BYTES,
            disks=len(self.disks),
            disk_bytes=settings.disk_size or _half_of_free_space(self.disks, files),
            disk_write_budget=settings.disk_write_budget,
            remote_ttl=settings.remote_ttl if self.remote else None,
            chunk_size=settings.chunk_size,
            policy=settings.eviction_policy,
            timeout=settings.timeout,
        )
        self.cache = Cache(config, self, time.monotonic())
        self.cache.recover(files, time.monotonic())
        if remote := self.cache.storage.remote:
            remote.check(time.monotonic())
        self._tick()

    def send(self, peer: int, message: Message) -> None:
        self.peers[peer](message)

    def submit(self, op: Op) -> None:
        self.runners[op.queue].submit(op)

    def move(self, source: int, target: int, size: int) -> None:
        self.pool.move(source, target, size)

    def record(
        self, arrived: float, prompt: int, output: int, prefix_hashes: list[bytes], per: int
    ) -> None:
        if self._recorder is not None:
            self._recorder.add(arrived, prompt, output, prefix_hashes, per)

    def advance_soon(self) -> None:
        """Once, after all that is readable now has been handled."""
        if not self._advancing:
            self._advancing = True
            self._loop.call_soon(self._advance)

    async def clear(self, choice: str) -> dict[str, Any]:
        if choice not in _CLEARS:
            raise UserError(f"There is no tier {choice[:40]!r}: choose ram, disk, remote or all")
        if choice == "remote" and self.remote is None:
            raise UserError("This server has no remote tier: it was started without --remote")
        tiers = _CLEARS[choice]
        if choice == "ram":
            await self.flush()
        await self._forget(tiers)
        if "remote" in tiers and self.remote is not None:
            try:
                await asyncio.to_thread(self.remote.wipe)
            except Exception as error:
                problem = self.remote.describe(error)
                raise UserError(f"The remote was not cleared ({problem}). Try again.") from None
            await self._forget(tiers)  # lookups may have fetched entries during the wipe
        if "disk" in tiers and self.cache.storage.disks.deleting:
            raise UserError(
                "Some files could not be deleted yet, and a restart would serve them again. "
                "The server keeps trying: see `kvtier status` for errors, and clear again."
            )
        return {"cleared": list(tiers)}

    async def flush(self) -> None:
        """Wait a while for the lower tiers to get what is on its way to them."""
        storage = self.cache.storage
        await _drain(
            lambda: storage.disks.pending + (storage.remote.pending if storage.remote else 0)
        )

    async def close(self) -> None:
        await self.flush()
        if self._recorder is not None:
            self._recorder.close()

    async def _forget(self, tiers: tuple[str, ...]) -> None:
        disks = self.cache.storage.disks
        self.cache.clear(tiers, time.monotonic())
        self.advance_soon()
        await _drain(lambda: self._voided_writes() + max(0, disks.deleting - disks.undeleted))

    def _voided_writes(self) -> int:
        running = (op for queue in self.cache.storage.queues for op in queue.running)
        return sum(op.void and isinstance(op, Write) for op in running)

    def _finish(self, op: Op) -> None:
        self.cache.finish(op, time.monotonic())
        self.advance_soon()

    def _advance(self) -> None:
        self._advancing = False
        self.cache.advance(time.monotonic())

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        self.cache.tick(time.monotonic())


async def _drain(work_left: Callable[[], int]) -> None:
    """Waits for as long as the work keeps shrinking: a large tier takes minutes to delete."""
    least = deadline = math.inf
    while (left := work_left()) and time.monotonic() < deadline:
        if left < least:
            least, deadline = left, time.monotonic() + _STUCK_SECONDS
        await asyncio.sleep(0.005)


def _open_disks(settings: Settings, gid: int) -> list[Disk]:
    disks, errors = [], []
    for directory in settings.disk:
        try:
            disks.append(Disk(directory, settings.disk_direct, settings.disk_bandwidth, gid))
        except DiskInUseError:
            raise
        except UserError as error:
            errors.append(error)
    if errors and not disks:
        raise errors[0]
    for failure in errors:
        log.warning("Going on with the other disks. %s", failure)
    return disks


def _half_of_free_space(disks: list[Disk], files: list[tuple[int, ChunkRef, float]]) -> int:
    """Our own files count as free, so that the quota is the same after a restart."""
    systems = {os.stat(disk.name).st_dev: os.statvfs(disk.name) for disk in disks}
    free = sum(system.f_bavail * system.f_frsize for system in systems.values())
    return (free + sum(file_bytes(ref.size) for _, ref, _ in files)) // 2
