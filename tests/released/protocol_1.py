"""Bytes recorded from commit 24b6fc4, which speaks protocol 1, and doubles that replay them."""

import contextlib
import logging
import socket
import socketserver
import tempfile
import threading

GREETING = b"kvtier\x01\x00"
SCHEDULER_HELLO = (
    b"c\x00\x00\x00\x99\xaeSchedulerHello\xb1stand-in-cad24070\xa8stand-in\xa8stand-in\xa7kv_both"
    b"\x80\x91\x83\xacblock_tokens\xcc\x80\xa6window\xc0\xa9recurrent\xc2\x01\xc2"
)
WORKER_HELLO = (
    b"0\x00\x00\x00\x95\xabWorkerHello\xb1stand-in-cad24070\x00\x91\x92\xc4\x08rw>\xc1jc\xcf\xa3"
    b"\xcd \x00\x80"
)
STATUS_COMMAND = b"\x11\x00\x00\x00\x93\xa7Command\xa6status\xa0"
REFUSAL = (
    b"k\x00\x00\x00\x92\xa7Refused\xd9`protocol version 2 met version 1: "
    b"install the same kvtier release for the server and the engines"
)


def call(path, opening):
    """Connect as that release's client. Returns all that the server says."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(30)
        sock.connect(str(path))
        sock.sendall(GREETING + opening)
        answer = b""
        while received := sock.recv(4096):
            answer += received
        return answer


class Server(socketserver.UnixStreamServer):
    """Greets with a pool, as that release's server does, and refuses everyone."""

    request_queue_size = 64
    refused = 0

    def finish_request(self, sock, address):
        with tempfile.TemporaryFile() as pool, contextlib.suppress(ConnectionError):
            socket.send_fds(sock, [GREETING], [pool.fileno()])
            sock.recv(len(GREETING))
            sock.sendall(REFUSAL)
        self.refused += 1


@contextlib.contextmanager
def in_thread(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


def serving(path):
    return in_thread(Server(str(path), None))


@contextlib.contextmanager
def lines_about(path):
    """What this process logs of that server. vLLM's logging keeps it from `caplog`."""
    lines = []

    class Collect(logging.Handler):
        def emit(self, record):
            if str(path) in record.getMessage():
                lines.append(record.getMessage())

    log, handler = logging.getLogger("kvtier.protocol"), Collect()
    log.addHandler(handler)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
