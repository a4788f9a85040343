"""The embedded server. Settings come on standard input; standard output says how the start went."""

import os
import sys

import msgspec

from kvtier.errors import UserError
from kvtier.protocol.limits import shortage
from kvtier.protocol.wire import READY
from kvtier.server.main import serve
from kvtier.settings import Settings


def _report(outcome: str) -> None:
    print(outcome, flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    # Leave the starter's process tree: other ranks and engines may outlive it.
    if os.fork() == 0:
        try:
            serve(settings, on_ready=lambda: _report(READY))
        except UserError as error:
            _report(str(error))
        except Exception as error:
            message = shortage(error)
            if message is None:
                raise
            _report(message)
    os._exit(0)
