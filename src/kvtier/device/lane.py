"""A thread that asks the server for slots and copies in one direction."""

import logging
import os
import threading
import time
from collections import deque
from dataclasses import dataclass

from kvtier import protocol
from kvtier.client import RETRY_SECONDS, Client, Lost, wait_for
from kvtier.device.base import Copy, Fence
from kvtier.device.layout import Layout
from kvtier.device.pool import MappedPool, Pools

log = logging.getLogger(__name__)

_BATCH_BYTES = 128 << 20  # slots go back to the server this often
_PAUSE_AFTER_ERROR_SECONDS = 1.0


@dataclass(eq=False)
class Job:
    transfer: protocol.Transfer
    fence: Fence
    copied: int = 0  # the leading pieces that are done
    doomed: bool = False  # no more grants will come

    @property
    def missing(self) -> list[protocol.Piece]:
        return self.transfer.pieces[self.copied :]


class Lane:
    """Every job ends up in `finished`, and by then none of its copies is running."""

    def __init__(
        self, client: Client, layout: Layout, pools: Pools, copy: Copy, to_device: bool
    ) -> None:
        self.finished: deque[Job] = deque()
        self.settled = threading.Event()  # it has the pool, or knows that it cannot have it yet
        self._client = client
        self._layout = layout
        self._pools = pools
        self._copy = copy
        self._to_device = to_device
        self._pool: MappedPool | None = None
        self._submitted: deque[Job] = deque()
        self._open: dict[int, Job] = {}
        self._granted: dict[Job, list[int]] = {}  # offsets still to copy, oldest job first
        self._stopping = False
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        name = "kvtier-load" if to_device else "kvtier-store"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._submitted.append(job)
        os.eventfd_write(self._wakeup, 1)

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            os.eventfd_write(self._wakeup, 1)
            self._thread.join()
            os.close(self._wakeup)

    def _run(self) -> None:
        while not self._stopping:
            try:
                self._turn()
            except Exception:
                log.exception("kvtier: a transfer failed, and its tokens are recomputed")
                self._hang_up()
                self.settled.set()
                time.sleep(_PAUSE_AFTER_ERROR_SECONDS)
            if not self._granted and not self._submitted:
                wait_for(self._client.wire, RETRY_SECONDS, self._wakeup)
                os.eventfd_write(self._wakeup, 1)  # so that reading never finds it empty
                os.eventfd_read(self._wakeup)
        self._hang_up()
        self.finished.extend(self._submitted)

    def _turn(self) -> None:
        client = self._client
        for message in client.poll(expecting=bool(self._open)):
            self._receive(message)
        if self._pool or not client.usable:
            self.settled.set()
        while self._submitted:
            job = self._submitted.popleft()
            if client.usable and job.transfer.pieces:
                self._open[job.transfer.job] = job
                client.send(job.transfer)
            else:
                self.finished.append(job)
        if self._granted:
            self._copy_batch(next(iter(self._granted)))
        elif client.silent:
            self._end_all()

    def _receive(self, message: protocol.ToClient | Lost) -> None:
        match message:
            case protocol.Welcome() if (wire := self._client.wire) and wire.received_fd is not None:
                self._pool = self._pools.acquire(wire.received_fd, message)
                wire.drop_fd()
            case protocol.Grant() if job := self._open.get(message.job):
                self._granted.setdefault(job, []).extend(message.offsets)
            case protocol.Fail() if job := self._open.get(message.job):
                job.doomed = True
                if job not in self._granted:
                    self._end(job)
            case Lost():
                self._hang_up()

    def _copy_batch(self, job: Job) -> None:
        pool, offsets, pieces = self._pool, self._granted[job], job.transfer.pieces
        assert pool is not None
        count = size = 0
        while count < len(offsets) and size < _BATCH_BYTES:
            piece = pieces[job.copied + count]
            size += len(piece.blocks) * self._layout.block_bytes[piece.group]
            count += 1
        batch = pieces[job.copied : job.copied + count]
        copies = self._layout.plan(batch, offsets[:count], pool.address)
        if len(copies.sizes):
            with pool.guards[self._to_device]:
                self._copy(copies, job.fence, pool.locked)
        job.copied += count
        self._client.send(protocol.Copied(job.transfer.job, count))
        del offsets[:count]
        if not offsets:
            del self._granted[job]
            if job.doomed or job.copied == len(pieces):
                self._end(job)

    def _end(self, job: Job) -> None:
        del self._open[job.transfer.job]
        self._granted.pop(job, None)
        self._client.send(protocol.End(job.transfer.job))
        self.finished.append(job)

    def _end_all(self) -> None:
        for job in list(self._open.values()):
            self._end(job)

    def _hang_up(self) -> None:
        self._client.close()
        self._end_all()
        if self._pool is not None:
            self._pools.release(self._pool)
            self._pool = None
