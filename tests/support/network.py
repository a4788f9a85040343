"""A network with nothing but loopback, for peers that cannot be kept from listening everywhere.

A network namespace belongs to a thread, and to the threads and processes that it then starts.
"""

import ctypes
import fcntl
import os
import socket
import struct
import threading
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    def __init__(self):
        with _returning():
            if _libc.unshare(_CLONE_NEWNET):
                from tests.support import needs  # it imports pytest, which SGLang's Python lacks

                needs.lacking(f"a network namespace needs {needs.ROOT_OR_NAMESPACES}")
            _switch_on_loopback()
            self._namespace = open(current())  # noqa: SIM115

    @contextmanager
    def entered(self):
        with _returning():
            _enter(self._namespace)
            yield


def current():
    """What another process passes to `join`, to be on this thread's network."""
    return f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"


def join(path):
    with open(path) as namespace:
        _enter(namespace)


def _switch_on_loopback():
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


@contextmanager
def _returning():
    with open(current()) as namespace:
        try:
            yield
        finally:
            _enter(namespace)


def _enter(namespace):
    is_there = os.path.samestat(os.fstat(namespace.fileno()), os.stat(current()))
    if not is_there and _libc.setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


if __name__ == "__main__":
    _switch_on_loopback()  # for scripts/pytest.sh
