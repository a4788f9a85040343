"""The cache as a state machine: messages, finished I/O and ticks go in."""

import math
from collections.abc import Collection, Iterable

from kvtier import protocol
from kvtier.core.engine import Engine
from kvtier.core.io import ChunkRef, Op, Outside, Probe
from kvtier.core.ledger import Ledger
from kvtier.core.planner import Planner
from kvtier.core.promotion import Promotion
from kvtier.core.storage import Config, Storage
from kvtier.core.tickets import Tickets
from kvtier.core.transfers import Transfers, Worker
from kvtier.protocol import MAX_CHUNKS, Message, ProtocolError

TICK_SECONDS = 0.05
_CALIBRATION_READS = 2
_MOST_CHUNK_TOKENS = 1 << 24


class Cache:
    """Call `advance` after any batch of other calls, and `tick` every `TICK_SECONDS`."""

    def __init__(self, config: Config, outside: Outside, now: float) -> None:
        self.config = config
        self.ledger = ledger = Ledger()
        self.storage = storage = Storage(config, ledger, outside, now)
        self.planner = planner = Planner(storage)
        self.tickets = Tickets(config, storage, planner, ledger, outside)
        self.transfers = Transfers(storage, planner, ledger, outside, config.timeout)
        self.promotion = Promotion(storage, planner, ledger)
        self.engines: dict[str, Engine] = {}
        self.workers: dict[int, Worker] = {}
        self._schedulers: dict[int, Engine] = {}
        self._outside = outside
        self._stirred = False  # something happened that an unanswered lookup may be waiting for

    def recover(self, files: Iterable[tuple[int, ChunkRef, float]], now: float) -> None:
        storage = self.storage
        storage.disks.recover(files, now)
        # The first request must not find out the hard way that a disk is slower than prefill.
        for queue in storage.disks.queues:
            for chunk in storage.index.chunks.values():
                if queue.reads.running == _CALIBRATION_READS:
                    break
                if chunk.disk == queue.number and not storage.read(chunk, queue, now, keep=False):
                    break

    def handle(self, peer: int, message: Message, now: float) -> None:
        if isinstance(message, protocol.Hello):
            self._greet(peer, message, now)
        elif engine := self._schedulers.get(peer):
            self._from_scheduler(engine, message, now)
        elif worker := self.workers.get(peer):
            self._from_worker(worker, message, now)
        else:
            raise ProtocolError("the first message must be a hello")

    def holds_pins(self, peer: int) -> bool:
        return peer in self.workers and self.workers[peer].pinned_bytes > 0

    def disconnect(self, peer: int, now: float) -> None:
        """The peer has closed its socket or died, so none of its copies is running."""
        if engine := self._schedulers.pop(peer, None):
            self.tickets.close_all(engine, now)
            engine.scheduler = engine.hello = None
        elif worker := self.workers.pop(peer, None):
            for number in list(worker.jobs):
                self.transfers.end(worker, number, now)
            engine = worker.engine
            del engine.workers[peer]
        else:
            return
        self._stirred = True
        engine.shape = None
        if engine.scheduler is None and not engine.workers:
            del self.engines[engine.id]
        else:
            engine.reshape(self.config.chunk_size)

    def finish(self, op: Op, now: float) -> None:
        self.storage.finish(op, now)
        self._stirred |= isinstance(op, Probe)

    def clear(self, tiers: Collection[str], now: float) -> None:
        if "ram" in tiers:
            self.promotion.clear(now)
            self.transfers.void_stores(list(self.workers.values()))
        self.storage.clear(tiers)

    def tick(self, now: float) -> None:
        self.storage.expire(now)
        self.transfers.expire(now)
        self.tickets.handoffs.expire(now)
        self.tickets.refresh(now)
        self.promotion.tick(now)
        self._stirred = True
        self.advance(now)

    def advance(self, now: float) -> None:
        if self._stirred:
            self._stirred = False
            self.tickets.answer_pending(now)
        self.transfers.grant_loads(now)
        # Staging comes before any slot is allocated, or what was just asked for could be evicted.
        self.planner.restage()
        self.transfers.grant_stores(now)
        self.planner.read(now)
        self.storage.advance(now)
        self._announce_removals()

    def _greet(self, peer: int, hello: protocol.Hello, now: float) -> None:
        if peer in self._schedulers or peer in self.workers:
            raise ProtocolError("a second hello")
        groups = hello.groups if isinstance(hello, protocol.SchedulerHello) else ()
        if math.lcm(*(group.block_tokens for group in groups)) > _MOST_CHUNK_TOKENS:
            raise ProtocolError("block sizes that no chunk can hold whole")
        engine = self.engines.setdefault(hello.engine, Engine(hello.engine))
        if isinstance(hello, protocol.WorkerHello):
            self.workers[peer] = Worker(peer, engine, hello)
            engine.workers[peer] = hello
        else:
            if engine.scheduler is not None:  # its old connection's end has not been read yet
                del self._schedulers[engine.scheduler]
                self.tickets.close_all(engine, now)
            self._schedulers[peer] = engine
            engine.scheduler, engine.hello, engine.joined = peer, hello, now
            self.ledger.account(hello.name)
        engine.reshape(self.config.chunk_size)
        self._stirred = True

    def _from_scheduler(self, engine: Engine, message: Message, now: float) -> None:
        match message:
            case protocol.Lookup():
                self.tickets.look_up(engine, message, now)
            case protocol.Started():
                self.tickets.start(engine, message, now)
            case protocol.Close():
                self.tickets.close(engine, message, now)
                self._stirred = True
            case protocol.Stalled() if engine.hello:
                self.ledger.account(engine.hello.name).stall_seconds += message.seconds
            case _:
                raise ProtocolError(f"{type(message).__name__} is not a scheduler's message")

    def _from_worker(self, worker: Worker, message: Message, now: float) -> None:
        match message:
            case protocol.Transfer():
                ticket = self.tickets.get(worker.engine, message.ticket)
                job = self.transfers.begin(worker, message, ticket, now)
                if ticket and not job.is_store:
                    self.tickets.admit(ticket, job.chunks)
            case protocol.Copied():
                self.transfers.copied(worker, message, now)
                self._stirred |= worker.jobs[message.job].is_store
            case protocol.End():
                self.transfers.end(worker, message.job, now)
            case protocol.Withdraw():
                self.transfers.withdraw(worker)
            case _:
                raise ProtocolError(f"{type(message).__name__} is not a worker's message")

    def _announce_removals(self) -> None:
        removed, self.ledger.removed = self.ledger.removed, []
        for peer, engine in self._schedulers.items() if removed else ():
            if engine.hello and engine.hello.wants_removals:
                for start in range(0, len(removed), MAX_CHUNKS):
                    self._outside.send(peer, protocol.Removed(removed[start : start + MAX_CHUNKS]))
