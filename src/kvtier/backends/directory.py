"""A directory that many nodes share as the remote tier, as on NFS, Lustre or CephFS.

Layout 1 is DIRECTORY/kvtier-v1/<first byte of the key>/<key>, and then .<tenant> if it has one.
A file's modification time is when its chunk was stored, and its access time is its last use.

Nobody coordinates. Keys are hashes, so the directory falls into equal parts, each with its share of
the size. Every writer trims one after a random number of bytes, and so the trims keep pace with the
writes however many nodes there are.
"""

import contextlib
import errno
import logging
import math
import os
import random
import re
import shutil
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.backends.base import FULL_ERRORS, RefusedError, RemoteBackend
from kvtier.backends.chunk_files import ChunkFiles
from kvtier.backends.mounts import is_mount_point, mount_point_of
from kvtier.backends.names import KEY_PATTERN, TENANT_PATTERN
from kvtier.backends.record import FORMAT
from kvtier.backends.waves import Waves
from kvtier.core.index.pages import file_bytes
from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.protocol.keys import HASH_BYTES
from kvtier.settings.sizes import format_size

log = logging.getLogger(__name__)

_OURS = re.compile(
    rf"{KEY_PATTERN}(?:\.(?P<tenant>{TENANT_PATTERN}))?(?P<partial>\.[0-9a-f]{{8}}\.tmp)?"
)
_SUBFOLDERS = 256
_LEAST_PART_BYTES = 64 << 30  # so many chunks that all parts are about as full
_ABANDONED_SECONDS = 120.0  # since a partial file last grew
_SWEPT = "swept"  # its time is that of its subfolder's latest sweep for the age limit
_TICK = 1e-5  # between two uses that are to be told apart
_THREADS = 16  # each `stat` may be a round trip
_STATS_PER_TASK = 256
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
_REFUSALS = (errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)


class _File(NamedTuple):
    path: str
    position: str
    size: int
    used: float
    stored: float
    is_partial: bool


class Directory(RemoteBackend):
    def __init__(
        self,
        directory: str,
        size: int,
        timeout: float,
        max_age: float | None,
        mount_point: Path | None = None,
    ) -> None:
        self.name = directory
        self._root = f"{directory}/kvtier-v{FORMAT}"
        self._files = ChunkFiles(direct=True)
        self._waves = Waves(timeout, _THREADS)
        self._max_age = max_age or math.inf
        self._mount_point = mount_point
        self._listers = ThreadPoolExecutor(_THREADS, "kvtier-stat")
        wanted = min(max(1, size // _LEAST_PART_BYTES), _SUBFOLDERS)
        self._parts = 2 ** (wanted.bit_length() - 1)  # a power of two divides the subfolders
        self._quota = size / self._parts
        # What a part grows by between two trims, on average. Many parts even each other out.
        self._slack = self._quota * min(0.01 * math.sqrt(self._parts), 0.06)
        self._until_trim = random.uniform(0, self._slack)
        self._trimming = threading.Lock()

    def state(self) -> dict[str, Any]:
        return {"mount_point": self._mount_point} if self._mount_point else {}

    def advice(self) -> tuple[str, str] | None:
        total = shutil.disk_usage(self.name).total
        if self._quota * self._parts <= total:
            return None
        return f"its whole file system has only {format_size(total)}", "Lower --remote-size."

    def check(self) -> None:
        """It makes its folder, but not on a bare mount point."""
        self._mount_point = self._mount_point or mount_point_of(self.name)
        if not is_mount_point(self._mount_point):
            raise OSError(f"{str(self._mount_point)!r} is no longer mounted")
        if not os.path.isdir(self.name):
            os.makedirs(self.name, exist_ok=True)
            log.warning("Made %r, on the file system at %r", self.name, str(self._mount_point))
        shared = stat.S_ISGID | stat.S_IWGRP
        self._files.for_group = os.stat(self.name).st_mode & shared == shared
        self._make(self._root)
        os.statvfs(self._root)  # no cache answers this

    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes = b""
    ) -> dict[bytes, float]:
        return self._waves.probe(rows, essential, lambda key: self._age(self.path(key, tenant)))

    def renew(self, rows: list[list[ChunkRef]]) -> set[bytes]:
        """A position is evicted whole, by its latest use, so one of its files stands for all."""
        missing: set[bytes] = set()
        for number, row in enumerate(rows):
            path = self.path(row[0].key, row[0].tenant)
            if (found := _stat(path)) is None:
                missing.update(ref.key for ref in row)
                continue
            used = int((time.time() + number * _TICK) * 1e9)
            with _ignoring(*_GONE, *_REFUSALS):
                os.utime(path, ns=(used, found.st_mtime_ns))
        return missing

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        with _ignoring(*_GONE):
            return self._files.read(self.path(ref.key, ref.tenant), ref, pool)
        return Outcome.MISSING

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        now, was_full = time.time(), False
        # An older one might have been passed over by the last sweep that is in time for it.
        oldest = now - self._max_age * (1 - 2 / SWEEPS_PER_LIMIT)
        with _refusals():
            for number, ref in enumerate(refs):
                date = stored[number] if stored else now
                if date < oldest or self._age(self.path(ref.key, ref.tenant)) is not None:
                    continue
                self._make_room(ref)
                times = (now - number * _TICK, date)
                try:
                    self._write(ref, pool, times)
                except OSError as error:
                    if error.errno not in FULL_ERRORS:
                        raise
                    was_full = True
                    self._free_space(ref)
                    self._write(ref, pool, times)
        if was_full:
            raise OSError(errno.ENOSPC, "its file system is full: lower --remote-size")

    def delete(self, refs: list[ChunkRef]) -> None:
        with _refusals():
            _unlink(self.path(ref.key, ref.tenant) for ref in refs)

    def wipe(self) -> None:
        self.check()
        _unlink(entry.path for entry, _ in self._list(range(_SUBFOLDERS)))

    def erase(self, tenant: bytes) -> int:
        self.check()
        files = self._list(range(_SUBFOLDERS))
        return _unlink(entry.path for entry, name in files if name["tenant"] == tenant.hex())

    def expire(self, seconds: float) -> None:
        """It deletes for two periods ahead, so a node can skip what another has just swept."""
        self.check()
        for subfolder in random.sample(range(_SUBFOLDERS), _SUBFOLDERS):
            mark, now = Path(self._subfolder(subfolder), _SWEPT), time.time()
            swept = _stat(mark)
            if swept is None or abs(now - swept.st_mtime) >= seconds:
                cutoff = now + 2 * seconds - self._max_age
                _unlink(file.path for file in self._stat_all([subfolder]) if file.stored < cutoff)
                with _ignoring(*_GONE):
                    mark.touch(0o660)

    def tidy(self) -> None:
        """One part, unless it is so full that the size must have been lowered."""
        with self._trimming, _ignoring(*_REFUSALS):
            for part in random.sample(range(self._parts), self._parts):
                if self._trim(part) < 1.25 * self._quota:
                    return

    def path(self, key: bytes, tenant: bytes = b"") -> str:
        path = f"{self._subfolder(key[0])}/{key.hex()}"
        return f"{path}.{tenant.hex()}" if tenant else path

    def _write(self, ref: ChunkRef, pool: memoryview, times: tuple[float, float]) -> None:
        path = self.path(ref.key, ref.tenant)
        temporary = f"{path}.{os.urandom(4).hex()}.tmp"
        with _ignoring(*_GONE):
            return self._files.write(temporary, path, ref, pool, times)
        self.check()
        self._make(self._subfolder(ref.key[0]))
        return self._files.write(temporary, path, ref, pool, times)

    def _make_room(self, ref: ChunkRef) -> None:
        """Writes wait for a trim, or they could outrun it."""
        size = file_bytes(ref.size)
        if size > self._quota:
            raise RefusedError(f"a chunk of {size} bytes does not fit: raise --remote-size")
        with self._trimming:
            self._until_trim -= size
            if self._until_trim < 0:
                self._until_trim = random.uniform(0, 2 * self._slack)
                self._trim(ref.key[0] % self._parts, size)

    def _free_space(self, ref: ChunkRef) -> None:
        """The file system has filled before the quota."""
        with self._trimming:
            self._trim(ref.key[0] % self._parts, 2 * file_bytes(ref.size), is_full=True)

    def _trim(self, part: int, room: int = 0, is_full: bool = False) -> int:
        """Gives the bytes that it found. On a file system that is full, those are its quota."""
        positions: defaultdict[str, list[_File]] = defaultdict(list)
        total, abandoned = 0, time.time() - _ABANDONED_SECONDS
        for file in self._stat_all(range(part, _SUBFOLDERS, self._parts)):
            if file.is_partial and max(file.stored, file.used) < abandoned:
                _unlink([file.path])
                continue
            total += file.size
            if not file.is_partial:
                positions[file.position].append(file)
        quota = min(total, self._quota) if is_full else self._quota
        excess = total + max(room, self._slack * quota / self._quota) - quota
        for files in sorted(positions.values(), key=lambda files: max(f.used for f in files)):
            if excess <= 0:
                break
            _unlink(file.path for file in files)
            excess -= sum(file.size for file in files)
        return total

    def _age(self, path: str) -> float | None:
        found = _stat(path)
        if found is None:
            return None
        age = max(0.0, time.time() - found.st_mtime)
        return age if age < self._max_age else None

    def _stat_all(self, subfolders: Iterable[int]) -> Iterator[_File]:
        listed = list(self._list(subfolders))
        tasks = (listed[at : at + _STATS_PER_TASK] for at in range(0, len(listed), _STATS_PER_TASK))
        return chain.from_iterable(self._listers.map(_stat_each, tasks))

    def _list(self, subfolders: Iterable[int]) -> Iterator[tuple[os.DirEntry[str], re.Match[str]]]:
        for subfolder in subfolders:
            with _ignoring(*_GONE):
                for entry in list(os.scandir(self._subfolder(subfolder))):
                    if name := _OURS.fullmatch(entry.name):
                        yield entry, name

    def _subfolder(self, number: int) -> str:
        return f"{self._root}/{number:02x}"

    def _make(self, folder: str) -> None:
        if not os.path.isdir(folder):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
                if self._files.for_group:
                    os.chmod(folder, 0o2770)


def _stat_each(listed: list[tuple[os.DirEntry[str], re.Match[str]]]) -> list[_File]:
    files = []
    for entry, name in listed:
        if found := _stat(entry.path):
            position, times = entry.name[: 2 * HASH_BYTES], (found.st_atime, found.st_mtime)
            files.append(_File(entry.path, position, found.st_size, *times, bool(name["partial"])))
    return files


def _stat(path: str | Path) -> os.stat_result | None:
    with _ignoring(*_GONE):
        return os.stat(path)
    return None


def _unlink(paths: Iterable[str]) -> int:
    """Gives how many were still there."""
    deleted = 0
    for path in paths:
        with _ignoring(*_GONE):
            os.unlink(path)
            deleted += 1
    return deleted


class _ignoring(contextlib.suppress):
    """As `suppress`, but by an OSError's number."""

    def __init__(self, *numbers: int) -> None:
        self._numbers = numbers

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, OSError) and error.errno in self._numbers


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _REFUSALS:
            raise RefusedError(f"it takes no writes: {error}") from None
        raise
