"""One rank's copies. The scheduler's thread never waits for the device to start one."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvtier.engine.copiers.base import NO_FENCE
from kvtier.engine.transfer import ChunkCopy, Load, Transfer
from kvtier.engine.worker.shard import Shard, UncachedShard
from kvtier.protocol import SKIP
from kvtier.sglang.compat.engine import Slots


class _Queued(NamedTuple):
    """A transfer whose blocks are still numbered within its prefix."""

    transfer: Transfer
    pages: list[tuple[int, Any]]  # of each pool: the first one's number, and those on the device
    events: list[Any]  # the model has done with those pages, and their list is on the host


class Transfers:
    """`mark` gives events for all that the device has been given so far."""

    def __init__(
        self, shard: Shard | UncachedShard, page_tokens: int, mark: Callable[[], Sequence[Any]]
    ) -> None:
        self._shard = shard
        self._page_tokens = page_tokens
        self._mark = mark
        self._queued: deque[_Queued] = deque()
        self._held_stores: list[_Queued] = []
        self._open: dict[tuple[bool, int], Future[bool]] = {}
        self._hung: list[Future[bool]] = []

    @property
    def has_hung(self) -> bool:
        return bool(self._hung)

    def submit(self, transfer: Transfer, slots: Sequence[Slots]) -> Future[bool]:
        """Its result is whether all was copied. A load has none while it may still write."""
        size = self._page_tokens
        pages = [
            (start // size + 1, (indices[::size] // size).to("cpu", non_blocking=True))
            for start, indices in slots
        ]
        events = [event for event in self._mark() if event is not None]
        queue = self._queued if isinstance(transfer, Load) else self._held_stores
        queue.append(_Queued(transfer, pages, events))
        future = self._open[_name(transfer)] = Future()
        future.set_running_or_notify_cancel()  # or SGLang would cancel it, and free the slots
        self._start_ready()
        return future

    def start_stores(self) -> None:
        """Once a step is planned: their threads, and the server's work, would hold that up."""
        self._queued += self._held_stores
        self._held_stores.clear()
        self._start_ready()

    def poll(self) -> None:
        self._shard.begin_serving()
        self._start_ready()
        for job in self._shard.take_finished():
            future = self._open.pop(_name(job.transfer))
            if job.stuck and isinstance(job.transfer, Load):
                self._hung.append(future)
            else:
                future.set_result(not job.missing)
        while self._hung and not self._shard.load_hung:
            self._hung.pop().set_result(False)

    def wait_briefly(self) -> None:
        """For an engine with nothing to compute, whose polling would slow the copies."""
        self.start_stores()
        if self._open and not self._queued:
            self._shard.wait_for_a_job()

    def drain(self) -> None:
        """Every copy has a deadline."""
        while self._open:
            self.wait_briefly()
            self.poll()

    def close(self) -> None:
        self.drain()
        self._shard.stop()
        while self._hung:
            self._hung.pop().set_result(False)

    def _start_ready(self) -> None:
        while self._queued and all(event.query() for event in self._queued[0].events):
            transfer, pages, _ = self._queued.popleft()
            tables = [dict(enumerate(each.tolist(), first)) for first, each in pages]
            chunks = [_on_device(chunk, tables[chunk.group]) for chunk in transfer.chunks]
            self._shard.start([replace(transfer, chunks=chunks)], NO_FENCE)


def _name(transfer: Transfer) -> tuple[bool, int]:
    return isinstance(transfer, Load), transfer.job


def _on_device(chunk: ChunkCopy, table: dict[int, int]) -> ChunkCopy:
    return replace(chunk, blocks=[SKIP if page == SKIP else table[page] for page in chunk.blocks])
