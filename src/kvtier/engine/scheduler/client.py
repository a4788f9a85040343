"""The scheduler's connection. An idle engine calls no hook, so a thread looks after it then."""

import threading
import time

from kvtier.protocol import Message, SchedulerHello, ToClient
from kvtier.protocol.client import RETRY_SECONDS, Client, Lost, wait_for

_MOST_UNREAD = 4096


class SchedulerClient:
    def __init__(self, socket: str, hello: SchedulerHello) -> None:
        self._client = Client(socket, hello)
        self._unread: list[ToClient | Lost] = []
        self._mutex = threading.Lock()
        self._polled = 0.0
        self._closed = threading.Event()
        # Only here, at start, is the server waited for: the first request should find it.
        while not self._read(expecting=True) and self._client.usable:
            wait_for(self._client.wire, RETRY_SECONDS)
        threading.Thread(target=self._keep, name="kvtier-keep", daemon=True).start()

    @property
    def usable(self) -> bool:
        return self._client.usable

    def send(self, message: Message) -> None:
        with self._mutex:
            self._client.send(message)

    def poll(self, expecting: bool = False) -> list[ToClient | Lost]:
        with self._mutex:
            self._read(expecting)
            self._polled = time.monotonic()
            messages, self._unread = self._unread, []
            return messages

    def wait(self, seconds: float) -> None:
        """Until there is something to poll."""
        with self._mutex:
            if not self._unread:
                wait_for(self._client.wire, seconds)

    def restart(self, hello: SchedulerHello) -> None:
        with self._mutex:
            self._client.restart(hello)
            self._unread = []

    def close(self) -> None:
        with self._mutex:
            self._closed.set()
            self._client.close()

    def _read(self, expecting: bool) -> bool:
        if not self._closed.is_set():
            self._unread += self._client.poll(expecting)
        if self._client.wire is not None:
            self._client.wire.drop_fd()  # only workers map the pool
        return bool(self._unread)

    def _keep(self) -> None:
        while not self._closed.wait(RETRY_SECONDS):
            if time.monotonic() - self._polled > RETRY_SECONDS and len(self._unread) < _MOST_UNREAD:
                with self._mutex:
                    self._read(expecting=False)
