"""Checks of the disks and the remote, with the server's own backends and chunks of their own."""

import errno
import mmap
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from kvtier.backends.base import Backend
from kvtier.backends.disk import Disk
from kvtier.backends.pool import Pool
from kvtier.backends.remote import open_remote
from kvtier.core.tiers.disk import DiskTier
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.protocol.keys import KEY_BYTES
from kvtier.server.config import SHARE_OF_FREE_SPACE
from kvtier.settings import Settings
from kvtier.settings.paths import nearest_existing
from kvtier.settings.sizes import format_size
from kvtier.tools.doctor.finding import Finding, fail, ok, warn

_CHUNK_BYTES = 4 << 20
_DISK_CHUNKS = 48
_REMOTE_CHUNKS = 8
_SLOW = 1e9  # bytes per second; an H100 computes an 8B model's KV at about three times this


def scratch_folder(directory: str) -> TemporaryDirectory[str]:
    """On that disk, and beside any server's folder."""
    try:
        return TemporaryDirectory(prefix="kvtier-doctor-", dir=nearest_existing(directory))
    except OSError as error:
        raise UserError(
            f"Cannot write to {directory!r}: {error.strerror}. "
            "Give --disk a directory that this user may write to."
        ) from None


def disk(directory: str, settings: Settings) -> Iterator[Finding]:
    with scratch_folder(directory) as folder, closing(Disk(folder, settings.disk_direct)) as tier:
        free = shutil.disk_usage(folder).free
        pool = memoryview(mmap.mmap(-1, _DISK_CHUNKS * _CHUNK_BYTES))
        speed = _read_speed(tier, _blobs(_DISK_CHUNKS), pool)
    if tier.direct:
        yield _judge(f"{directory} takes O_DIRECT and", speed, "Use local NVMe, or add a --disk.")
    else:
        yield warn(
            f"{directory} is used without O_DIRECT, so the page cache holds a second copy",
            "Use ext4 or XFS on a local disk, and leave --disk-direct on.",
        )
    share = (settings.disk_size or 0) / len(settings.disk)
    if share > free and share > free + _held_bytes(directory):
        yield warn(
            f"{directory} has {format_size(free)} free, for a quota of {format_size(share)}",
            "Lower --disk-size, or free space.",
        )


def disk_quota(settings: Settings) -> int:
    """What a server would take. Its own files count as free space."""
    if settings.disk_size:
        return settings.disk_size
    places = map(nearest_existing, settings.disk)
    free = {place.stat().st_dev: shutil.disk_usage(place).free for place in places}
    return int(SHARE_OF_FREE_SPACE * (sum(free.values()) + sum(map(_held_bytes, settings.disk))))


def remote(settings: Settings) -> Iterator[Finding]:
    if not settings.remote:
        return
    refs = _blobs(_REMOTE_CHUNKS)
    with ExitStack() as stack:
        adviser = backend = stack.enter_context(closing(open_remote(settings)))
        if settings.remote_size:  # or a mistyped one would evict what the servers have stored
            backend = stack.enter_context(
                closing(open_remote(replace(settings, remote_size=2**62)))
            )
        pool = stack.enter_context(closing(Pool(_REMOTE_CHUNKS * _CHUNK_BYTES)))
        backend.attach(pool.fd, pool.view)
        try:
            speed = _within(6 * settings.timeout, lambda: _try_out(backend, refs, pool.view))
            advice = adviser.advice()
        except Exception as error:
            yield _remote_failure(backend, error, settings)
            return
    yield _judge(backend.name, speed, "See docs/remote.md for the speed that your model needs.")
    if advice:
        yield warn(*advice)


def _try_out(backend: Backend, refs: list[ChunkRef], pool: memoryview) -> float:
    backend.check()
    try:
        return _read_speed(backend, refs, pool)
    finally:
        backend.delete(refs)


def _within(seconds: float, work: Callable[[], float]) -> float:
    """A mount that hangs never lets a thread go."""
    with ThreadPool(1) as thread:
        try:
            return thread.apply_async(work).get(seconds)
        except multiprocessing.TimeoutError:
            raise TimeoutError("it does not answer") from None


def _remote_failure(backend: Backend, error: Exception, settings: Settings) -> Finding:
    """The doctor lends nothing itself: what others stored there would go when it ends."""
    if settings.remote_lend and isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return warn(
            f"{backend.name} answers, but has no room to try a chunk in",
            "Start a server, which lends it RAM, and run this again.",
        )
    return fail(
        f"{backend.name}: {backend.describe(error)}",
        "Check that the store runs and has room, and the URL, credentials and permissions.",
    )


def _blobs(count: int) -> list[ChunkRef]:
    return [
        ChunkRef(os.urandom(KEY_BYTES), b"", _CHUNK_BYTES, n * _CHUNK_BYTES) for n in range(count)
    ]


def _read_speed(backend: Backend, refs: list[ChunkRef], pool: memoryview) -> float:
    data = os.urandom(_CHUNK_BYTES)
    for ref in refs:
        pool[ref.offset : ref.offset + ref.size] = data
    backend.write(refs, pool)
    with ThreadPoolExecutor(DiskTier.read_depth) as threads:
        began = time.perf_counter()
        outcomes = set(threads.map(lambda ref: backend.read(ref, pool), refs))
        seconds = time.perf_counter() - began
    if outcomes != {Outcome.OK}:
        raise UserError(f"{backend.name} did not return what was written. Check it, or replace it.")
    return len(pool) / seconds


def _judge(subject: str, speed: float, advice: str) -> Finding:
    text = f"{subject} reads {format_size(speed)}/s"
    return ok(text) if speed >= _SLOW else warn(f"{text}: a GPU may recompute faster", advice)


def _held_bytes(directory: str) -> int:
    """A server's files count towards its quota. It may delete some meanwhile."""
    total = 0
    for path in Path(directory, "kvtier").glob("*/*/*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total
