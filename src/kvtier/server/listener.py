"""The Unix socket that engines join at, and the lock that keeps other servers off it."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import socket
import stat
import time
from collections.abc import Callable
from pathlib import Path

from kvtier.errors import UserError
from kvtier.protocol import MAX_CONNECTIONS

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_PREDECESSOR_SECONDS = 1.0
_STOPPING_SECONDS = 15.0


class SocketInUseError(UserError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"Another kvtier server has the socket {path!r}: stop it, or give --socket another path"
        )


class Listener:
    """Takes the path over from a dead server, but never from a live one.

    Cleaners of /tmp delete files that are in use. So once started, it looks at the socket, the lock
    and their folders a few times a second, and puts back what has gone.
    """

    def __init__(self, path: str, gid: int) -> None:
        """Binds at once, so that a second server is refused before it takes any memory."""
        self._path, self._lock_path, self._gid = path, f"{path}.lock", gid
        self._lock_fd: int | None = None
        self.problem = ""  # why no engine can join now, if none can
        self._accepting = False
        self._timer: asyncio.TimerHandle | None = None
        try:
            os.makedirs(os.path.dirname(path), mode=0o755, exist_ok=True)
            self._folders = {folder: folder.stat() for folder in reversed(Path(path).parents)}
            self._wait_for_lock()
            self._socket, self._socket_file = _bind(path, gid)
        except OSError as error:
            raise UserError(
                f"Cannot listen on {path!r}: {error.strerror}. Give --socket a path of your own."
            ) from None

    def start(self, on_connection: Callable[[socket.socket], None]) -> None:
        self._on_connection = on_connection
        self._loop = asyncio.get_running_loop()
        self._socket.listen(MAX_CONNECTIONS)
        self._check()

    def close(self) -> None:
        """The lock stays until the process ends, so that a successor waits for the last writes."""
        if self._timer is not None:
            self._timer.cancel()
        self._pause()
        if _is_at(self._path, self._socket_file):
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._socket.close()
        self.problem = "The server is stopping"

    def _check(self) -> None:
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        if _is_at(self._path, self._socket_file):
            # Engines can join without the lock, and no other server takes a socket that answers.
            with contextlib.suppress(OSError, SocketInUseError):
                self._lock()
        else:
            try:
                self._bind_again()
            except OSError as error:
                self._report(f"Cannot listen on {self._path!r} again: {error.strerror}")
                return
            except UserError as error:
                self._report(str(error))
                return
        if not self._accepting:
            self._accepting = True
            self._loop.add_reader(self._socket, self._accept)
            self._accept()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            self._report("")
        except OSError as error:
            # The socket stays readable, so trying again before the next check would spin the loop.
            self._pause()
            advice = ". Raise ulimit -n" if error.errno == errno.EMFILE else ""
            self._report(f"Cannot accept a connection: {error.strerror}{advice}")
        else:
            self._report("")
            self._on_connection(connection)

    def _pause(self) -> None:
        if self._accepting:
            self._accepting = False
            self._loop.remove_reader(self._socket)

    def _report(self, problem: str) -> None:
        if problem == self.problem:
            return
        self.problem = problem
        if problem:
            log.error("No engine can join. %s", problem)
        else:
            log.info("Engines can join again")

    def _bind_again(self) -> None:
        self._pause()
        for folder, before in self._folders.items():
            _restore_folder(folder, before)
        self._lock()
        old = self._socket
        self._socket, self._socket_file = _bind(self._path, self._gid)
        self._socket.listen(MAX_CONNECTIONS)
        old.close()
        log.warning("The socket %r had gone, and is bound again", self._path)

    def _wait_for_lock(self) -> None:
        began = time.monotonic()
        while True:
            try:
                return self._lock()
            except SocketInUseError:
                # A server that is stopping removes its socket first, and then finishes its writes.
                limit = _PREDECESSOR_SECONDS if os.path.exists(self._path) else _STOPPING_SECONDS
                if time.monotonic() - began > limit:
                    raise
            time.sleep(0.02)

    def _lock(self) -> None:
        """Hold the lock of the file that has the name now. That of a deleted file stops nobody."""
        if self._lock_fd is not None and _is_at(self._lock_path, os.fstat(self._lock_fd)):
            return
        fd = os.open(self._lock_path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                raise SocketInUseError(self._path) from None
            raise
        if self._lock_fd is not None:
            os.close(self._lock_fd)
        self._lock_fd = fd


def _bind(path: str, gid: int) -> tuple[socket.socket, os.stat_result]:
    """The socket, and its file. No other file gets that inode while the socket is open."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise UserError(f"{path!r} exists and is not a socket: give --socket another path")
        if _is_listening(path):
            raise SocketInUseError(path)
        os.unlink(path)
    sock = _new_socket()
    try:
        sock.bind(path)
        # Nobody can connect before `listen`, so there is no moment with wider permissions.
        os.chown(path, -1, gid)
        os.chmod(path, 0o600 if gid < 0 else 0o660)
        return sock, os.lstat(path)
    except OSError:
        sock.close()
        raise


def _is_listening(path: str) -> bool:
    with _new_socket() as probe:
        return probe.connect_ex(path) in (0, errno.EAGAIN)  # the latter if its backlog is full


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _is_at(path: str, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.lstat(path), file)
    except OSError:
        return False


def _restore_folder(folder: Path, before: os.stat_result) -> None:
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700)
        with contextlib.suppress(PermissionError):
            os.chown(folder, -1, before.st_gid)
            os.chown(folder, before.st_uid, -1)
        folder.chmod(stat.S_IMODE(before.st_mode))
    elif folder.stat().st_uid not in (before.st_uid, os.geteuid(), 0):
        # Its owner could put a socket of their own in the place of ours.
        raise UserError(f"{str(folder)!r} now belongs to another user: remove it")
