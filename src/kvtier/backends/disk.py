"""A file per chunk, read and written straight between the disk and the pool.

Layout 1 is DIRECTORY/kvtier/v1/<first byte of the key>/<key>.<parent key>.<length>. The name
holds all that the index needs, so a restart opens no file.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kvtier.backends.base import Backend
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, is_intact
from kvtier.core.allocator import PAGE_BYTES, padded
from kvtier.core.io import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.protocol.keys import KEY_BYTES

_KEY = f"[0-9a-f]{{{2 * KEY_BYTES}}}"
_NAME = re.compile(rf"({_KEY})\.({_KEY}|)\.([1-9][0-9]{{0,11}})")
_PREDECESSOR_SECONDS = 3.0


class DiskInUseError(UserError):
    pass


class _HeaderPages(threading.local):
    """Aligned for O_DIRECT, and kept by each thread: unmapping a page interrupts every core."""

    def __init__(self) -> None:
        self.read, self.write = mmap.mmap(-1, PAGE_BYTES), mmap.mmap(-1, PAGE_BYTES)


_pages = _HeaderPages()


class Disk(Backend):
    def __init__(
        self, directory: str, direct: bool = True, bandwidth: int | None = None, gid: int = -1
    ) -> None:
        self.name = directory
        self.direct = direct
        self.root = Path(directory, "kvtier", f"v{FORMAT}")
        self._gid = gid
        self._bandwidth = bandwidth
        self._busy_until = 0.0
        self._pacing = threading.Lock()
        try:
            os.makedirs(directory, exist_ok=True)
            self._make_folder(self.root.parent)
            self._lock = os.open(self.root.parent, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise UserError(
                f"Cannot use {directory!r} for the disk tier: {error.strerror}. "
                "Give --disk a directory that this user may write to."
            ) from None
        if os.stat(directory).st_mode & stat.S_IWOTH and self._is_a_strangers():
            self.close()
            raise UserError(
                f"{str(self.root.parent)!r} belongs to another user, who could plant KV in it. "
                "Give --disk a directory of your own."
            )
        self._take_lock()

    def close(self) -> None:
        os.close(self._lock)

    def scan(self) -> Iterator[tuple[ChunkRef, float]]:
        """Each chunk with its age in seconds. Writes that a crash cut short are removed."""
        now = time.time()
        for folder in _entries(self.root):
            for entry in _entries(folder.path):
                with contextlib.suppress(OSError):
                    match = _NAME.fullmatch(entry.name)
                    if match and entry.name[:2] == folder.name:
                        key, parent = bytes.fromhex(match[1]), bytes.fromhex(match[2])
                        yield (
                            ChunkRef(key, parent, int(match[3])),
                            max(0, now - entry.stat().st_mtime),
                        )
                    elif entry.name.endswith(".tmp"):
                        os.unlink(entry.path)

    def path(self, ref: ChunkRef) -> str:
        return f"{self.root}/{ref.key[:1].hex()}/{ref.key.hex()}.{ref.parent.hex()}.{ref.size}"

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        slot = pool[ref.offset : ref.offset + padded(ref.size)]
        self._pace(len(slot))
        header = _pages.read
        try:
            moved = self._transfer(self.path(ref), os.O_RDONLY, header, slot)
        except FileNotFoundError:
            return Outcome.MISSING
        whole = moved == PAGE_BYTES + len(slot)
        intact = whole and is_intact(header[:HEADER_BYTES], ref.key, slot[: ref.size])
        return Outcome.OK if intact else Outcome.CORRUPT

    def write(self, refs: list[ChunkRef], pool: memoryview) -> None:
        # No fsync: after a power cut, the checksum turns a torn file into a miss.
        for ref in refs:
            slot = pool[ref.offset : ref.offset + padded(ref.size)]
            self._pace(len(slot))
            path = self.path(ref)
            temporary = f"{path}.tmp"
            if not os.path.isdir(folder := os.path.dirname(path)):
                for level in (self.root.parent, self.root, Path(folder)):
                    self._make_folder(level)
            header, flags = _pages.write, os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            header[:HEADER_BYTES] = header_for(ref.key, slot[: ref.size])
            try:
                if self._transfer(temporary, flags, header, slot) < PAGE_BYTES + len(slot):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.rename(temporary, path)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(temporary)
                raise

    def delete(self, refs: list[ChunkRef]) -> None:
        failure = None
        for ref in refs:
            try:
                os.unlink(self.path(ref))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                failure = error
        if failure:
            raise failure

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

    def _make_folder(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700)
        if self._gid >= 0 and path.stat().st_uid == os.geteuid():
            os.chown(path, -1, self._gid)
            path.chmod(0o2770)

    def _is_a_strangers(self) -> bool:
        folder = self.root.parent.lstat()
        return folder.st_uid not in (0, os.geteuid()) and folder.st_gid != self._gid

    def _take_lock(self) -> None:
        deadline = time.monotonic() + _PREDECESSOR_SECONDS
        while True:
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    self.close()
                    raise DiskInUseError(
                        f"Another kvtier server is using {self.name!r}. Connect the engine to "
                        "that server's socket, or give --disk another directory."
                    ) from None
                time.sleep(0.05)

    def _pace(self, size: int) -> None:
        if self._bandwidth:
            with self._pacing:
                now = time.monotonic()
                until = self._busy_until = max(self._busy_until, now) + size / self._bandwidth
            time.sleep(until - now)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
