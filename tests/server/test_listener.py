import asyncio
import errno
import fcntl
import os
import resource
import shutil
import socket
import stat
from contextlib import ExitStack

import pytest

from kvtier.protocol.client import is_served
from kvtier.server import listener as module
from kvtier.server.listener import Listener, SocketInUseError
from tests.support import needs
from tests.support.servers import load, request, store, until

GID = 4321 if os.geteuid() == 0 else os.getegid()


class Rig:
    """Listeners in this process. Each has a loop of its own, which runs only when it is told to."""

    def __init__(self, folder, stack):
        self.folder = folder / "run" / "kvtier"
        self.path = self.folder / "s.sock"
        self.lock = self.folder / "s.sock.lock"
        self.folder.mkdir(parents=True)
        self._stack = stack
        self._loops = {}
        self.joined = []

    def listener(self):
        async def start():
            listener.start(lambda sock: self.joined.append((listener, sock.close())))

        listener = Listener(str(self.path), GID)
        loop = self._loops[listener] = asyncio.new_event_loop()
        self._stack.callback(loop.close)
        self._stack.callback(listener.close)
        loop.run_until_complete(start())
        return listener

    def run(self, listener, turns=5):
        for _ in range(turns):
            self._loops[listener].run_until_complete(asyncio.sleep(0.002))

    def can_join(self, listener):
        self.run(listener)
        self.joined.clear()
        is_served(str(self.path))
        self.run(listener)
        return self.joined == [(listener, None)]

    def is_locked(self):
        with self.lock.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def access(self):
        paths = (self.path, self.lock, self.folder, self.folder.parent)
        return [(stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) for path in paths]


@pytest.fixture
def rig(lab, monkeypatch):
    monkeypatch.setattr(module, "_CHECK_SECONDS", 0.001)
    monkeypatch.setattr(module, "_PREDECESSOR_SECONDS", 0)
    with ExitStack() as stack:
        yield Rig(lab.folder, stack)


def leave_a_dead_socket(rig):
    rig.path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(rig.path))


@pytest.mark.parametrize(
    "damage",
    [
        lambda rig: rig.path.unlink(),
        lambda rig: rig.path.rename(rig.folder / "moved"),
        lambda rig: rig.lock.unlink(),
        lambda rig: shutil.rmtree(rig.folder),
        lambda rig: shutil.rmtree(rig.folder.parent),
        leave_a_dead_socket,
    ],
    ids=["socket", "moved", "lock", "folder", "parent", "dead socket"],
)
def test_what_is_deleted_comes_back_with_its_group_and_mode(rig, damage):
    os.chown(rig.folder, -1, GID)
    rig.folder.chmod(0o2770)
    rig.folder.parent.chmod(0o711)
    listener, before = rig.listener(), rig.access()
    assert before[0] == (0o660, GID)
    damage(rig)
    assert rig.can_join(listener) and not listener.problem
    assert rig.is_locked() and rig.access() == before
    listener.close()
    assert not rig.path.exists()


@pytest.mark.parametrize("place", ["path", "folder"])
def test_a_file_in_the_way_is_reported_once_and_left_alone(rig, place, caplog):
    listener, file = rig.listener(), getattr(rig, place)
    shutil.rmtree(rig.folder)
    file.parent.mkdir(exist_ok=True)
    file.write_text("theirs")
    assert not rig.can_join(listener) and str(rig.path) in listener.problem
    assert file.read_text() == "theirs" and caplog.text.count("No engine can join") == 1
    file.unlink()
    assert rig.can_join(listener) and not listener.problem


def test_it_does_not_bind_in_a_folder_that_another_user_has_made(rig):
    needs.other_users()
    listener = rig.listener()
    shutil.rmtree(rig.folder)
    rig.folder.mkdir()
    os.chown(rig.folder, 4321, -1)
    assert not rig.can_join(listener) and "another user" in listener.problem


@pytest.mark.parametrize("notices", [True, False])
def test_a_successor_that_came_first_keeps_its_socket(rig, notices):
    old = rig.listener()
    shutil.rmtree(rig.folder)
    successor = rig.listener()
    if notices:
        rig.run(old)
        assert "Another kvtier server" in old.problem
    old.close()
    assert rig.can_join(successor)


def test_a_live_server_keeps_its_socket_while_its_lock_is_gone(rig):
    listener = rig.listener()
    rig.lock.unlink()
    with pytest.raises(SocketInUseError):
        rig.listener()
    assert rig.can_join(listener) and not listener.problem


def test_without_descriptors_it_tries_once_for_each_check(rig, monkeypatch):
    def accept(sock):
        tries.append(sock)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(module, "_CHECK_SECONDS", 3600)
    listener, tries = rig.listener(), []
    monkeypatch.setattr(socket.socket, "accept", accept)
    assert not rig.can_join(listener)
    assert len(tries) == 1 and "ulimit -n" in listener.problem


def test_a_real_server_outlasts_its_socket_and_a_lack_of_descriptors(lab):
    server = lab.server()
    store(first := lab.engine(), "a", 2)
    lab.socket.unlink()
    until(lambda: is_served(str(lab.socket)))

    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))):
        is_served(str(lab.socket))
        until(lambda: server.log.read_text().count("Too many open files") >= 2)
    assert load(first, "a", 2) == 2
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)

    until(lambda: "Engines can join again" in server.log.read_text())
    assert load(lab.engine(), "a", 2) == 2 and request(server, "GET", "/health")[0] == 200
    assert len(server.log.read_text().splitlines()) < 10
