"""A disk's `kvtier` folder: it is this server's alone, and it may go away."""

import contextlib
import errno
import fcntl
import logging
import os
import stat
import time
from pathlib import Path

from kvtier.backends.base import LostError
from kvtier.backends.mounts import is_mount_point, mount_point_of
from kvtier.errors import UserError

log = logging.getLogger(__name__)

_PREDECESSOR_SECONDS = 3.0


class DiskInUseError(UserError):
    pass


class Folder:
    def __init__(self, directory: str, gid: int) -> None:
        self.path = Path(directory, "kvtier")
        self._directory = directory
        self._gid = gid
        self._locks = contextlib.ExitStack()
        self._opened: os.stat_result | None = None
        try:
            self._open(_PREDECESSOR_SECONDS)
        except OSError as error:
            raise UserError(
                f"Cannot use {directory!r} for the disk tier: {error.strerror}. "
                "Give --disk a directory that this user may write to."
            ) from None
        self._mount_point = mount_point_of(directory)

    def close(self) -> None:
        self._opened = None
        self._locks.close()

    def confirm(self) -> None:
        """Raise unless the path still leads to the folder that was locked."""
        opened = self._opened
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if opened is not None and os.path.samestat(opened, os.stat(self.path)):
                return
        raise LostError(f"{str(self.path)!r} has gone")

    def restore(self) -> None:
        """Take the folder again if it has gone, or make it anew, but not on a bare mount point."""
        try:
            self.confirm()
        except LostError:
            self.close()
            if not is_mount_point(self._mount_point):
                raise LostError(f"{str(self._mount_point)!r} is no longer mounted") from None
            self._open(0)
            log.warning("%r had gone, and is used again", str(self.path))

    def make(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700)
        if self._gid >= 0 and path.stat().st_uid == os.geteuid():
            os.chown(path, -1, self._gid)
            path.chmod(0o2770)

    def _open(self, wait_seconds: float) -> None:
        os.makedirs(os.path.realpath(self._directory), exist_ok=True)
        self.make(self.path)
        if os.stat(self._directory).st_mode & stat.S_IWOTH and self._belongs_to_another():
            raise UserError(
                f"{str(self.path)!r} belongs to another user, who could plant KV in it. "
                "Give --disk a directory of your own."
            )
        deadline = time.monotonic() + wait_seconds
        while not self._lock():
            if time.monotonic() >= deadline:
                raise DiskInUseError(
                    f"Another kvtier server is using {self._directory!r}, on this machine or on "
                    "one that shares it. Connect the engine to that server's socket, or give "
                    "--disk another directory."
                )
            time.sleep(0.05)

    def _lock(self) -> bool:
        """Earlier releases lock the folder, but other machines see only the lock on a file."""
        with contextlib.ExitStack() as locks:
            try:
                folder = _flock(locks, self.path, os.O_RDONLY | os.O_DIRECTORY)
                self._lock_file(locks)
            except BlockingIOError:
                return False
            self._opened, self._locks = os.fstat(folder), locks.pop_all()
        return True

    def _lock_file(self, locks: contextlib.ExitStack) -> None:
        path = self.path / "lock"
        try:
            try:
                # A file that is open for writing would keep its disk from going read-only.
                fd = _flock(locks, path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
            except OSError as error:
                if error.errno != errno.EBADF:
                    raise
                fd = _flock(locks, path, os.O_RDWR | os.O_NOFOLLOW)  # as NFS demands
        except BlockingIOError:
            raise
        except OSError as error:
            log.warning(
                "Cannot lock %r (%s), so make sure that no other machine uses this directory",
                str(path),
                error.strerror,
            )
            return
        if self._gid >= 0 and os.fstat(fd).st_uid == os.geteuid():
            os.fchmod(fd, 0o660)

    def _belongs_to_another(self) -> bool:
        folder = self.path.lstat()
        return folder.st_uid not in (0, os.geteuid()) and folder.st_gid != self._gid


def _flock(locks: contextlib.ExitStack, path: Path, flags: int) -> int:
    fd = os.open(path, flags, 0o600)
    locks.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return fd
