"""Joins the cache's decisions to real back ends, real connections and a real clock."""

import asyncio
import gc
import time
from collections import deque
from collections.abc import Callable

from kvtier.backends.base import Backend
from kvtier.backends.pool import Pool, affordable_size
from kvtier.backends.remote import open_lender, open_remote
from kvtier.backends.runner import Runner
from kvtier.core.cache import TICK_SECONDS, Cache
from kvtier.core.tiers.ops import Op
from kvtier.protocol import Close, Lookup, Message
from kvtier.server.clock import Clock
from kvtier.server.config import config_of, free_space, limits_of, open_disks
from kvtier.server.lag import TimedSelector
from kvtier.server.recorder import Recorder
from kvtier.settings import Settings

_IO_SECONDS = 0.0005  # of each step, for finished I/O
_MESSAGE_SECONDS = 0.001
_LONG_STEP_SECONDS = 0.001


class Node:
    def __init__(self, settings: Settings, lag: TimedSelector, gid: int = -1) -> None:
        self.settings = settings
        self.lag = lag
        self.started = time.monotonic()
        self.peers: dict[int, Callable[[Message], None]] = {}
        self.last_hang_up: float | None = None
        self.erasing = asyncio.Lock()  # many sweeps at once would each pay for all the others
        self._loop = asyncio.get_running_loop()
        self._finished: deque[Op] = deque()
        self._inboxes: deque[Callable[[], bool]] = deque()
        self._step_is_due = False
        self._advance_is_due = False
        self._recorder = Recorder(settings.record) if settings.record else None
        self.remote = open_remote(settings) if settings.remote else None
        self.lender = open_lender(settings) if settings.remote_lend else None
        self.disks = open_disks(settings, gid)
        self.pool = Pool(affordable_size(settings.ram, settings.remote_lend or 0))
        if self.remote:
            self.remote.attach(self.pool.fd, self.pool.view)
        backends: list[Backend] = [*self.disks, *filter(None, [self.remote])]
        self.runners = [Runner(backend, self.pool.view, self._finish) for backend in backends]
        self.clock = Clock()
        self.has_all_disks = len(self.disks) == len(settings.disk)
        self._free_bytes = free_space(self.disks)  # at the start
        limits = limits_of(settings, self._free_bytes)
        config = config_of(settings, limits, self.pool.size, len(self.disks), self.remote)
        self.cache = Cache(config, self, self.clock.now())
        if self.cache.storage.remote:
            self.cache.storage.remote.connect(self.clock.now())
        self._tick()

    # The cache's effects.

    def send(self, peer: int, message: Message) -> None:
        if peer in self.peers:
            self.peers[peer](message)

    def submit(self, op: Op) -> None:
        self.runners[op.tier].submit(op)

    def move(self, source: int, target: int, size: int) -> None:
        self.pool.move(source, target, size)

    def zero(self, offset: int, size: int) -> None:
        self.pool.zero(offset, size)

    def record(self, arrived: float, lookup: Lookup, close: Close, chunk_tokens: int) -> None:
        if self._recorder is not None:
            self._recorder.add(arrived + self.clock.stopped_seconds, lookup, close, chunk_tokens)

    # The loop.

    def add_inbox(self, handle_one: Callable[[], bool]) -> None:
        """Connections take turns. `handle_one` is called until it gives False."""
        self._inboxes.append(handle_one)
        self.step_soon()

    def step_soon(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            self._loop.call_soon(self._step)

    def set_time(self) -> None:
        self.cache.storage.set_time(time.time())

    def change(self, settings: Settings) -> None:
        self.settings = settings
        self.cache.set_limits(limits_of(settings, self._free_bytes), self.clock.now())
        self.step_soon()

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        for client in filter(None, [self.lender, self.remote]):
            client.close()

    def _step(self) -> None:
        try:
            self._take_step()
        except OSError as error:  # elsewhere these are outlived, but not in mid-change
            raise RuntimeError("a step of the cache failed") from error

    def _take_step(self) -> None:
        """A little of everything, so that no burst and no chore holds up the rest."""
        began = time.monotonic()
        self.set_time()
        if not self._advance_is_due:
            self._take_input()
        # After input that took long, the cache's own work gets the next step to itself.
        self._advance_is_due = time.monotonic() - began > _LONG_STEP_SECONDS
        more = self._advance_is_due or self.cache.advance(self.clock.now())
        self._step_is_due = False
        if more or self._finished or self._inboxes:
            self.step_soon()

    def _take_input(self) -> None:
        deadline = time.monotonic() + _IO_SECONDS
        while self._finished and time.monotonic() < deadline:
            self.cache.finish(self._finished.popleft(), self.clock.now())
        deadline = time.monotonic() + _MESSAGE_SECONDS
        while self._inboxes and time.monotonic() < deadline:
            handle_one = self._inboxes.popleft()
            if handle_one():
                self._inboxes.append(handle_one)

    def _finish(self, op: Op) -> None:
        """On an I/O thread. A step that is due looks at the queue last, so it needs no waking."""
        self._finished.append(op)
        if not self._step_is_due:
            self._loop.call_soon_threadsafe(self.step_soon)

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        lower = self.cache.storage.lower
        timeouts = [tier.errors["timeout"] for tier in lower]
        self.cache.tick(self.clock.now())
        for tier, runner, before in zip(lower, self.runners, timeouts, strict=True):
            if tier.errors["timeout"] > before:
                runner.report("it did not answer in time")
        # A sweep frees as many objects as it makes, so they would pile up for one long collection.
        gc.collect(0)
        self.step_soon()
