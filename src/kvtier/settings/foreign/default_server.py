"""LMCache's server and its engines meet at port 5555 even if neither names it.

An engine of ours that names nothing starts a server of its own. So `kvtier server` leaves a link to
its socket, which tells such an engine to join it instead.
"""

import contextlib
import os
from pathlib import Path

from kvtier.errors import UserError
from kvtier.settings.fields import Settings
from kvtier.settings.foreign.addresses import LMCACHE_PORT
from kvtier.settings.paths import runtime_directory, runtime_socket

_AT_THE_PORT = f"port-{LMCACHE_PORT}.sock"


def announce(server: Settings) -> None:
    if _may_be_default(server):
        with contextlib.suppress(OSError, UserError):  # the server reports what is wrong there
            _link().unlink(missing_ok=True)
            _link().symlink_to(server.socket or runtime_socket())


def withdraw(server: Settings) -> None:
    """For a `kvtier serve` that takes the socket over."""
    if _may_be_default(server):
        with contextlib.suppress(OSError, UserError):
            if os.readlink(_link()) == (server.socket or runtime_socket()):
                _link().unlink()


def socket_for(engine: Settings) -> str | None:
    """The announced one, if the engine names that port, or neither a server nor a tier."""
    has_tiers = engine.socket is None and (engine.ram or engine.disk or engine.remote)
    if _may_be_default(engine) and not has_tiers:
        with contextlib.suppress(OSError, UserError):
            return os.readlink(_link())
    return None


def _may_be_default(settings: Settings) -> bool:
    return settings.socket is None or Path(settings.socket).name == _AT_THE_PORT


def _link() -> Path:
    return runtime_directory() / "lmcache-default"
