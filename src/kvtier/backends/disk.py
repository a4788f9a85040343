"""A file per chunk, read and written straight between the disk and the pool.

Layout 1 is DIRECTORY/kvtier/v1/<first byte of the key>/<key>.<parent key>.<length>, and then
.<tenant> if it has one. The name holds all that the index needs, so a restart opens no file.
"""

import contextlib
import errno
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from kvtier.backends.base import LocalBackend, UndeletedError
from kvtier.backends.chunk_files import ChunkFiles
from kvtier.backends.folder import Folder
from kvtier.backends.names import KEY_PATTERN, TENANT_PATTERN
from kvtier.backends.record import FORMAT
from kvtier.core.index.pages import padded
from kvtier.core.tiers.ops import ChunkRef, Outcome, StoredChunk
from kvtier.protocol.keys import HASH_BYTES

log = logging.getLogger(__name__)

_NAME = re.compile(
    rf"({KEY_PATTERN})\.({KEY_PATTERN}|)\.([1-9][0-9]{{0,11}})(?:\.({TENANT_PATTERN}))?"
)
_SUBFOLDERS = 256
_FILES_PER_SCAN = 2048
_TURN_SECONDS = 0.25
_WIPED = "cleared-"
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_GONE = (FileNotFoundError, NotADirectoryError)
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
        self._files = ChunkFiles(direct, for_group=gid >= 0)
        self._folder = Folder(directory, gid)
        self.root = self._folder.path / f"v{FORMAT}"
        self._exact_ages = exact_ages
        self._bandwidth = bandwidth
        self._busy_until = 0.0
        self._throttling = threading.Lock()
        self._checking = threading.Lock()

    @property
    def direct(self) -> bool:
        return self._files.direct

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
        self._throttle(padded(ref.size))
        try:
            return self._files.read(self.path(ref), ref, pool)
        except _GONE:
            self._folder.confirm()
            return Outcome.MISSING

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        for ref, date in zip_longest(refs, stored):
            self._throttle(padded(ref.size))
            self._folder.confirm()
            path, times = self.path(ref), (date, date) if date else None
            try:
                self._files.write(f"{path}.tmp", path, ref, pool, times)
            except FileNotFoundError:
                self._folder.make(self.root)
                self._folder.make(Path(path).parent)
                self._files.write(f"{path}.tmp", path, ref, pool, times)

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
        for name in _listing(self._folder.path):
            wiped = f"{self._folder.path}/{name}"
            if name.startswith(_WIPED) and not os.path.islink(wiped):
                for subfolder in _listing(wiped):
                    failures += self._purge_subfolder(f"{wiped}/{subfolder}")[:1]
                _remove_if_empty(wiped)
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

    def _throttle(self, size: int) -> None:
        if self._bandwidth:
            with self._throttling:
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
