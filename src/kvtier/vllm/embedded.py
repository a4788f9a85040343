"""Keeps the private server running for as long as the engine does."""

import contextlib
import logging
import socket
import threading

from kvtier.engine.autostart import ensure_server
from kvtier.errors import UserError
from kvtier.settings import Settings

log = logging.getLogger(__name__)

_PAUSE_SECONDS = (0.5, 2.0, 10.0, 60.0)  # before each try, so that the old pool is unmapped


class EmbeddedServer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connection = ensure_server(settings)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="kvtier-server", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        while not self._closed.is_set():
            with self._connection as connection, contextlib.suppress(OSError):
                connection.settimeout(None)
                while not self._closed.is_set() and connection.recv(64):
                    pass
            self._restart()

    def _restart(self) -> None:
        pauses = iter(_PAUSE_SECONDS)
        while not self._closed.wait(next(pauses, _PAUSE_SECONDS[-1])):
            try:
                self._connection = ensure_server(self._settings)
                return
            except UserError as error:
                log.warning("kvtier: cannot restart the server yet. %s", error)
