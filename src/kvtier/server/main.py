"""The server's life: start, serve, stop."""

import asyncio
import ctypes
import errno
import functools
import gc
import grp
import json
import logging
import os
import resource
import time
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec.structs import replace

from kvtier import __version__
from kvtier.errors import UserError
from kvtier.protocol.limits import ulimit
from kvtier.server import connections, http, signals
from kvtier.server.clear import flush
from kvtier.server.commands import run_command
from kvtier.server.lag import TimedSelector
from kvtier.server.listener import Listener
from kvtier.server.node import Node
from kvtier.server.remote import maintain_remote
from kvtier.server.status import status
from kvtier.settings import Settings
from kvtier.settings.paths import runtime_socket

log = logging.getLogger(__name__)

_FIRST_CLIENT_SECONDS = 30.0
_LAST_CLIENT_SECONDS = 0.5
_RECOVERY_WAIT_SECONDS = 0.15
_M_ARENA_MAX = -8
_NO_GROUP = 2**32 - 1
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def serve(settings: Settings, on_ready: Callable[[], None] | None = None) -> NoReturn:
    """Serve until a signal comes. An embedded server, given `on_ready`, ends with its clients."""
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s kvtier %(levelname)s %(message)s", force=True
    )
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _limit_malloc_arenas()
    selector = TimedSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.set_exception_handler(_crash)
    signals.handle_during_start(loop)
    loop.run_until_complete(_serve(settings, selector, on_ready))
    os._exit(0)  # an I/O thread may be stuck for good, and a normal exit would wait for it


async def _serve(
    settings: Settings, selector: TimedSelector, on_ready: Callable[[], None] | None
) -> None:
    gid, path = _group_id(settings.group), settings.socket or runtime_socket()
    if settings.group and not settings.socket:
        log.warning("The default socket is for this user alone: give --socket for the group")
    listener = Listener(path, gid)
    http_socket = http.bind(settings)
    node = Node(settings, selector, gid)
    node.settings = replace(
        settings,
        socket=path,
        autostart=True if on_ready else None,  # engines restart only a server that says so
        ram=node.pool.size,
        http_port=http_socket.getsockname()[1],
    )
    stop = signals.stop_event()
    await _wait_briefly_for_recovery(node)
    listener.start(
        functools.partial(connections.accept, node, functools.partial(run_command, node))
    )
    stop_http = await http.serve(http_socket, node, listener)
    gc.freeze()  # or each full collection would go through all that has been imported
    selector.reset()
    chunks, shown = node.cache.storage.index.disk.chunks, json.dumps(status(node).settings)
    log.info("%s is ready, with %d chunks on disk. Settings: %s", __version__, chunks, shown)
    recovery = asyncio.create_task(_report_recovery(node))
    upkeep = asyncio.create_task(maintain_remote(node))
    if on_ready is None:
        await stop.wait()
    else:
        on_ready()
        await _wait_for_last_client(node, stop)
    listener.close()
    await stop_http()
    recovery.cancel()
    upkeep.cancel()
    await flush(node)
    node.close()


async def _wait_briefly_for_recovery(node: Node) -> None:
    """A small cache is recovered in a moment, and then the very first request hits."""
    deadline = time.monotonic() + _RECOVERY_WAIT_SECONDS
    while node.cache.storage.disks.recovering and time.monotonic() < deadline:
        await asyncio.sleep(0.002)


async def _report_recovery(node: Node) -> None:
    storage = node.cache.storage
    if storage.disks.recovering:
        log.info("The rest of the disk is being recovered. Requests hit what has been found.")
        while storage.disks.recovering:
            await asyncio.sleep(0.1)
        log.info("Recovered the disk, with %d chunks", storage.index.disk.chunks)


async def _wait_for_last_client(node: Node, stop: asyncio.Event) -> None:
    deadline = time.monotonic() + _FIRST_CLIENT_SECONDS
    while (node.peers or time.monotonic() < deadline) and not stop.is_set():
        await asyncio.sleep(0.05)
        if node.last_hang_up is not None:
            deadline = node.last_hang_up + _LAST_CLIENT_SECONDS
    if not stop.is_set():
        log.info("Stopping, as no engine is connected")


def _limit_malloc_arenas() -> None:
    """glibc reserves 64 MiB of addresses for each thread, which would leave none for stacks."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None and ulimit("-v") is not None:
        mallopt(_M_ARENA_MAX, 1)


def _group_id(group: str | None) -> int:
    if group is None:
        return -1
    try:
        numeric = group.isdecimal() and int(group) < _NO_GROUP
        return int(group) if numeric else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise UserError(f"There is no group {group!r}: give --group a name or an id") from None


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """After a bug the index cannot be trusted, and a dead server costs only recomputation."""
    error = context.get("exception")
    if isinstance(error, OSError) and error.errno in _NO_DESCRIPTORS:
        # asyncio reports each of a hundred tries a second to accept an HTTP connection.
        _warn_once(f"{context['message']}: {error.strerror}", int(time.monotonic() / 60))
        return
    log.error("%s", context["message"], exc_info=error)
    if "handle" in context and not isinstance(error, OSError):
        os._exit(70)


@functools.lru_cache(maxsize=16)
def _warn_once(text: str, minute: int) -> None:
    """Once in each minute, as a repeated call comes from the cache."""
    log.warning("%s", text)
