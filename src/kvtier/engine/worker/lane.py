"""A thread that asks the server for slots, and has them copied in one direction."""

import ctypes
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvtier import protocol
from kvtier.engine.copiers.base import Fence
from kvtier.engine.copiers.copier import Copier
from kvtier.engine.layout import Layout
from kvtier.engine.transfer import ChunkCopy, Store, Transfer
from kvtier.engine.worker.pool import MappedPool, MappingError, Pools
from kvtier.protocol.client import RETRY_SECONDS, Client, Lost, wait_for
from kvtier.protocol.wire import Wire

log = logging.getLogger(__name__)

_PAUSE_AFTER_ERROR_SECONDS = 1.0
_MAP_AGAIN_SECONDS = 10.0


@dataclass(eq=False)
class LaneJob:
    """A transfer, and how far its lane has got with it."""

    transfer: Transfer
    fence: Fence
    granted: int = 0  # the leading chunks that have slots
    copied: int = 0  # the leading chunks that are done
    denied: bool = False  # no more grants will come
    stuck: list[int] = field(default_factory=list)  # blocks that a hung copy may still touch

    @property
    def missing(self) -> list[ChunkCopy]:
        return self.transfer.chunks[self.copied :]


class _Flight(NamedTuple):
    """Chunks that are being copied. Their slots go back to the server together."""

    job: LaneJob
    chunks: list[ChunkCopy]
    batches: list[Future[None]]

    @property
    def done(self) -> bool:
        return all(batch.done() for batch in self.batches)


class Lane:
    """Every job ends up in `finished`. By then only copies of its `stuck` blocks can be running,
    and none once `hung` is false again.
    """

    def __init__(
        self,
        socket: str,
        hello: protocol.WorkerHello,
        layout: Layout,
        pools: Pools,
        copier: Copier,
        deadline: float,
        job_ended: threading.Event,
    ) -> None:
        self.finished: deque[LaneJob] = deque()
        self.has_started = threading.Event()  # it has the pool, or cannot have it yet
        self.hung = False
        self._client = Client(socket, hello, before_close=self._drain)
        self._hello = hello
        self._layout = layout
        self._pools = pools
        self._copier = copier
        self._deadline = deadline
        self._job_ended = job_ended
        self._pool: MappedPool | None = None
        self._submitted: deque[LaneJob] = deque()
        self._open: dict[int, LaneJob] = {}
        self._flights: deque[_Flight] = deque()
        self._stopping = False
        self._unmappable = ""  # why, as last logged
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._thread = threading.Thread(target=self._run, name="kvtier-lane", daemon=True)
        self._thread.start()

    def submit(self, job: LaneJob) -> None:
        self._submitted.append(job)
        self._wake()

    def stop(self) -> None:
        """A hung lane is left behind, with the slots and the pool that its copy may yet use."""
        if self._stopping:
            return
        self._stopping = True
        self._wake()
        while self._thread.is_alive() and not self.hung:
            self._thread.join(RETRY_SECONDS)
        if not self._thread.is_alive():
            os.close(self._wakeup)

    def _wake(self, *_: object) -> None:
        os.eventfd_write(self._wakeup, 1)

    def _sleep(self, wire: Wire[protocol.ToClient] | None) -> None:
        wait_for(wire, RETRY_SECONDS, self._wakeup)
        self._wake()  # so that reading never finds it empty
        os.eventfd_read(self._wakeup)

    def _run(self) -> None:
        while not self._stopping:
            try:
                self._turn()
            except MappingError as error:
                self._do_without_pool(str(error))
            except Exception:
                log.exception("kvtier: a transfer failed, and its tokens are recomputed")
                self._hang_up()
                self.has_started.set()
                time.sleep(_PAUSE_AFTER_ERROR_SECONDS)
            self._sleep(self._client.wire)
        self._hang_up()
        self._copier.stop()
        self._fail_submitted()

    def _turn(self) -> None:
        client = self._client
        for message in client.poll(expecting=bool(self._open)):
            self._receive(message)
        if self._pool or not client.usable:
            self.has_started.set()
        while self._flights and self._flights[0].done:
            self._land(self._flights[0])
        while self._submitted:
            job = self._submitted.popleft()
            if client.usable and job.transfer.chunks:
                self._open[job.transfer.job] = job
                client.send(job.transfer.request())
            else:
                self.finished.append(job)
        if self._copier.busy_seconds > self._deadline:
            self._hang_up()
        elif client.silent and not self._flights:
            self._end_all()

    def _receive(self, message: protocol.ToClient | Lost) -> None:
        match message:
            case protocol.Welcome():
                self._map_pool(message)
            case protocol.Grant() if message.job in self._open:
                job, offsets = self._open[message.job], message.offsets
                count = self._chunks_per_flight(job, len(offsets))
                for first in range(0, len(offsets), count):
                    self._launch(job, offsets[first : first + count])
            case protocol.Fail() if message.job in self._open:
                job = self._open[message.job]
                job.denied = True
                if job.copied == job.granted:
                    self._end(job)
            case Lost():
                self._hang_up()

    def _map_pool(self, welcome: protocol.Welcome) -> None:
        wire = self._client.wire
        if wire is not None and wire.received_fd is not None:
            self._pool = self._pools.acquire(wire.received_fd, welcome)
            self._unmappable = ""
            wire.drop_fd()

    def _chunks_per_flight(self, job: LaneJob, granted: int) -> int:
        """About a batch, and such that the copier's threads get equal shares."""
        chunks = job.transfer.chunks[job.granted : job.granted + granted]
        size = sum(len(chunk.blocks) * self._layout.block_bytes[chunk.group] for chunk in chunks)
        threads = self._copier.threads
        flights = threads * math.ceil(size / self._copier.batch_bytes / threads)
        return math.ceil(granted / flights)

    def _launch(self, job: LaneJob, offsets: list[int]) -> None:
        pool = self._pool
        assert pool is not None
        chunks = job.transfer.chunks[job.granted : job.granted + len(offsets)]
        copies = self._layout.plan(chunks, offsets, pool.address)
        batches = self._copier.submit(copies, job.fence, pool)
        self._flights.append(_Flight(job, chunks, batches))
        job.granted += len(chunks)
        if isinstance(job.transfer, Store):  # or the chunk would carry another tenant's KV along
            for offset, size in self._layout.gaps(chunks, offsets):
                ctypes.memset(pool.address + offset, 0, size)
        for batch in batches:
            batch.add_done_callback(self._wake)

    def _land(self, flight: _Flight) -> None:
        for batch in flight.batches:
            batch.result()
        job = self._flights.popleft().job
        job.copied += len(flight.chunks)
        self._client.send(protocol.Copied(job.transfer.job, len(flight.chunks)))
        if not job.missing or (job.denied and job.copied == job.granted):
            self._end(job)

    def _end(self, job: LaneJob) -> None:
        del self._open[job.transfer.job]
        self._client.send(protocol.End(job.transfer.job))
        self.finished.append(job)
        self._job_ended.set()

    def _end_all(self) -> None:
        for job in list(self._open.values()):
            self._end(job)

    def _fail_submitted(self) -> None:
        while self._submitted:
            self.finished.append(self._submitted.popleft())

    def _hang_up(self) -> None:
        self._client.close()
        self._end_all()
        if self._pool is not None:
            self._pools.release(self._pool)
            self._pool = None

    def _do_without_pool(self, trouble: str) -> None:
        """Fail every job for a while, before the pool is tried again."""
        if trouble != self._unmappable:
            self._unmappable = trouble
            log.error("kvtier: serving without the cache: %s", trouble)
        self._hang_up()
        self.has_started.set()
        until = time.monotonic() + _MAP_AGAIN_SECONDS
        self._fail_jobs_until(lambda: time.monotonic() >= until or self._stopping, trouble)

    def _drain(self) -> None:
        """Return once no copy is running, as closing the connection gives all its slots away."""
        batches = [batch for flight in self._flights for batch in flight.batches]
        running = [batch for batch in batches if not batch.cancel()]
        while wait(running, RETRY_SECONDS).not_done:
            if self._copier.busy_seconds > self._deadline:
                self._sit_out_hang()
        self._flights.clear()

    def _sit_out_hang(self) -> None:
        """Fail every job at once, but keep the slots until the copy ends, if it ever does."""
        trouble = f"a copy has hung for {self._deadline:g} s. Try another copy_path"
        log.error("kvtier: serving without the cache: %s", trouble)
        self._client.send(protocol.Withdraw())
        self.hung = True
        for flight in self._flights:
            if not flight.done:
                blocks = (block for chunk in flight.chunks for block in chunk.blocks)
                flight.job.stuck += [block for block in blocks if block != protocol.SKIP]
        self.finished.extend(self._open.values())
        self._open.clear()
        self._fail_jobs_until(lambda: all(flight.done for flight in self._flights), trouble)
        self.hung = False
        log.warning("kvtier: the hung copy has ended, and the cache is used again")

    def _fail_jobs_until(self, is_over: Callable[[], bool], trouble: str) -> None:
        """Another connection tells this server and any later one why, so that no request waits."""
        reporter = Client(self._client.path, replace(self._hello, trouble=trouble))
        while not is_over():
            self._fail_submitted()
            reporter.stay_connected()
            self._sleep(None)
        reporter.close()
