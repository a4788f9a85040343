"""`vllm` for a guide's shell: has the test fork a real engine, and lives as long as that does."""

import json
import os
import signal
import socket
import sys

with socket.socket(socket.AF_UNIX) as test:
    test.connect(os.environ["GUIDE_ENGINES"])
    order = {"words": sys.argv[1:], "variables": dict(os.environ), "pid": os.getpid()}
    test.sendall(json.dumps(order).encode() + b"\n")
    signal.signal(signal.SIGTERM, lambda *_: test.shutdown(socket.SHUT_WR))
    test.recv(1)
