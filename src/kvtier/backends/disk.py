"""A file per chunk, read and written straight between the disk and the pool.

Layout 1 is DIRECTORY/kvtier/v1/<first byte of the key>/<key>.<parent key>.<length>, and then
.<tenant> if it has one. The name holds all that the index needs, so a restart opens no file.
"""

import contextlib
import errno
import logging
import mmap
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from kvtier.backends.base import LocalBackend, UndeletedError
from kvtier.backends.folder import Folder
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, is_intact
from kvtier.core.index.pages import PAGE_BYTES, padded
from kvtier.core.tiers.ops import ChunkRef, Outcome, StoredChunk
from kvtier.protocol.keys import HASH_BYTES, KEY_BYTES, TENANT_BYTES

log = logging.getLogger(__name__)

_KEY = f"[0-9a-f]{{{2 * KEY_BYTES}}}"
_TENANT = f"[0-9a-f]{{{2 * TENANT_BYTES}}}"
_NAME = re.compile(rf"({_KEY})\.({_KEY}|)\.([1-9][0-9]{{0,11}})(?:\.({_TENANT}))?")
_SUBFOLDERS = 256
_FILES_PER_SCAN = 2048
_TURN_SECONDS = 0.25
_WIPED = "cleared-"
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_GONE = (FileNotFoundError, NotADirectoryError)


class _HeaderPages(threading.local):
    """Aligned for O_DIRECT, and kept by each thread: unmapping a page interrupts every core."""

    def __init__(self) -> None:
        self.read, self.write = mmap.mmap(-1, PAGE_BYTES), mmap.mmap(-1, PAGE_BYTES)


_pages = _HeaderPages()
_scanning = threading.Lock()


class Disk(LocalBackend):
    def __init__(
        self,
        directory: str,
        direct: bool = True,
        bandwidth: int | None = None,
        gid: int = -1,
        exact_ages: bool = False,
    ) -> None:
        self.name = directory
        self.direct = direct
        self._folder = Folder(directory, gid)
        self.root = self._folder.path / f"v{FORMAT}"
        self._gid = gid
        self._exact_ages = exact_ages
        self._bandwidth = bandwidth
        self._busy_until = 0.0
        self._pacing = threading.Lock()
        self._checking = threading.Lock()

    def close(self) -> None:
        self._folder.close()

    def path(self, ref: ChunkRef) -> str:
        path = f"{self.root}/{ref.key[:1].hex()}/{ref.key.hex()}.{ref.parent.hex()}.{ref.size}"
        return f"{path}.{ref.tenant.hex()}" if ref.tenant else path

    def check(self) -> None:
        with self._checking:
            self._folder.restore()

    def scan(self, cursor: int) -> tuple[list[StoredChunk], int | None]:
        found: list[StoredChunk] = []
        with _turn_to_scan():
            while cursor < _SUBFOLDERS and len(found) < _FILES_PER_SCAN:
                found += self._scan_subfolder(f"{cursor:02x}")
                cursor += 1
        self._folder.confirm()
        return found, cursor if cursor < _SUBFOLDERS else None

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        slot = pool[ref.offset : ref.offset + padded(ref.size)]
        self._pace(len(slot))
        header = _pages.read
        try:
            moved = self._transfer(self.path(ref), os.O_RDONLY, header, slot)
        except _GONE:
            self._folder.confirm()
            return Outcome.MISSING
        whole = moved == PAGE_BYTES + len(slot)
        intact = whole and is_intact(header[:HEADER_BYTES], ref.key, slot[: ref.size])
        return Outcome.OK if intact else Outcome.CORRUPT

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        # No fsync: after a power cut, the checksum turns a torn file into a miss.
        for ref, date in zip_longest(refs, stored):
            slot = pool[ref.offset : ref.offset + padded(ref.size)]
            self._pace(len(slot))
            self._folder.confirm()
            path = self.path(ref)
            _pages.write[:HEADER_BYTES] = header_for(ref.key, slot[: ref.size])
            try:
                self._write_file(path, slot, date)
            except FileNotFoundError:
                self._folder.make(self.root)
                self._folder.make(Path(path).parent)
                self._write_file(path, slot, date)

    def delete(self, refs: list[ChunkRef]) -> None:
        self._folder.confirm()
        failures = {}
        for ref in refs:
            try:
                os.unlink(self.path(ref))
            except _GONE:
                pass
            except OSError as error:
                failures[ref] = error
        if failures:
            raise UndeletedError(list(failures), next(iter(failures.values())))

    def wipe(self) -> None:
        """One rename, so that a clear of millions of files is whole even after kill -9."""
        self._folder.confirm()
        with contextlib.suppress(FileNotFoundError):
            self.root.rename(self._folder.path / f"{_WIPED}{os.urandom(4).hex()}")

    def sync(self) -> None:
        """So that no power cut brings back what has been deleted."""
        for subfolder in _listing(self.root):
            with contextlib.suppress(*_GONE):
                fd = os.open(self.root / subfolder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)

    def purge(self) -> None:
        failures: list[OSError] = []
        for wiped in _listing(self._folder.path):
            if wiped.startswith(_WIPED) and not (self._folder.path / wiped).is_symlink():
                for subfolder in _listing(self._folder.path / wiped):
                    failures += self._purge_subfolder(f"{self._folder.path}/{wiped}/{subfolder}")[
                        :1
                    ]
                _remove_if_empty(f"{self._folder.path}/{wiped}")
        if failures:
            raise failures[0]

    def _scan_subfolder(self, subfolder: str) -> Iterator[StoredChunk]:
        """Writes that a crash cut short are removed."""
        now, path = time.time(), f"{self.root}/{subfolder}"
        ages: dict[bytes, float] = {}  # the shards of a position are mostly as old as one another
        for name in _listing(path):
            match = _NAME.fullmatch(name)
            if match and name.startswith(subfolder):
                key = bytes.fromhex(match[1])
                position = key[:HASH_BYTES]
                if position not in ages or self._exact_ages:
                    try:
                        ages[position] = max(0, now - os.stat(f"{path}/{name}").st_mtime)
                    except OSError:
                        continue
                parent, tenant = bytes.fromhex(match[2]), bytes.fromhex(match[4] or "")
                yield StoredChunk(key, parent, int(match[3]), ages[position], tenant)
            elif name.endswith(".tmp"):
                with contextlib.suppress(OSError):
                    os.unlink(f"{path}/{name}")

    def _purge_subfolder(self, subfolder: str) -> list[OSError]:
        """Files that are not chunks are left."""
        failures = []
        for name in _listing(subfolder):
            if _NAME.fullmatch(name.removesuffix(".tmp")):
                try:
                    os.unlink(f"{subfolder}/{name}")
                    self.purged += 1
                except (FileNotFoundError, IsADirectoryError):
                    pass
                except OSError as error:
                    failures.append(error)
        _remove_if_empty(subfolder)
        return failures

    def _write_file(self, path: str, slot: memoryview, stored: float | None) -> None:
        temporary, flags = f"{path}.tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        try:
            if self._transfer(temporary, flags, _pages.write, slot) < PAGE_BYTES + len(slot):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if stored:
                os.utime(temporary, (stored, stored))
            os.rename(temporary, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

    def _transfer(self, path: str, flags: int, header: mmap.mmap, slot: memoryview) -> int:
        direct = self.direct
        try:
            fd = os.open(path, flags | (os.O_DIRECT if direct else 0), 0o600)
            try:
                if flags == os.O_RDONLY:
                    return os.preadv(fd, [header, slot], 0)
                if self._gid >= 0:
                    os.fchmod(fd, 0o660)
                return os.pwritev(fd, [header, slot], 0)
            finally:
                os.close(fd)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            self.direct = False  # the file system refuses O_DIRECT; status says so
            return self._transfer(path, flags, header, slot)

    def _pace(self, size: int) -> None:
        if self._bandwidth:
            with self._pacing:
                now = time.monotonic()
                until = self._busy_until = max(self._busy_until, now) + size / self._bandwidth
            time.sleep(until - now)


@contextlib.contextmanager
def _turn_to_scan() -> Iterator[None]:
    """Scans at once would pass the GIL around for each file. A slow disk is not waited for."""
    has_turn = _scanning.acquire(timeout=_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            _scanning.release()


def _listing(folder: str | Path) -> list[str]:
    """One bad folder holds up no other. A shortage will pass, so the caller hears of it."""
    try:
        return os.listdir(folder)
    except _GONE:
        return []
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        log.warning("Passing over %r: %s", str(folder), error.strerror)
        return []


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
