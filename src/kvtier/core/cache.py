"""The cache as a state machine: messages, finished I/O and ticks go in, and `Effects` come out."""

import itertools
import math
from collections.abc import Collection

from kvtier import protocol
from kvtier.core.chores import Chore, Chores
from kvtier.core.config import Config, Limits
from kvtier.core.effects import Effects
from kvtier.core.eviction.base import Visit
from kvtier.core.index.tenants import Tenant
from kvtier.core.requests.engine import Engine
from kvtier.core.requests.hints.hints import Hints
from kvtier.core.requests.prefetch.planner import Planner
from kvtier.core.requests.prefetch.promotion import Promotion
from kvtier.core.requests.tickets import Tickets
from kvtier.core.requests.trails import Trails
from kvtier.core.requests.transfers.job import Worker
from kvtier.core.requests.transfers.transfers import Transfers
from kvtier.core.requests.watches import Watches
from kvtier.core.stats.sizing import Sizing
from kvtier.core.stats.stats import Stats
from kvtier.core.tiers.devices import DeviceCopy
from kvtier.core.tiers.ops import Op
from kvtier.core.tiers.storage import Storage
from kvtier.protocol import Message, ProtocolError

TICK_SECONDS = 0.05
_MOST_CHUNK_TOKENS = 1 << 24
_LEAST_DEVICES = 1 / 8  # of the pool. Smaller ones would add too little for their write-backs
_FORGOTTEN_PER_SLICE = 1024


class Cache:
    """Call `tick` every `TICK_SECONDS`, and after any calls `advance`, until it gives False."""

    def __init__(self, config: Config, effects: Effects, now: float) -> None:
        self.config = config
        self.chores = chores = Chores()
        self.storage = storage = Storage(config, chores, effects, now)
        self.stats = stats = Stats(self._new_sizing(), storage.index)
        storage.index.listen(stats)
        self.watches = Watches(storage, chores, effects)
        self.planner = planner = Planner(storage)
        self.trails = trails = Trails(storage)
        self.tickets = Tickets(storage, planner, trails, stats, chores, effects, config.timeout)
        self.transfers = Transfers(storage, planner, trails, stats, chores, effects, config.timeout)
        self.promotion = Promotion(storage, planner, stats)
        self.hints = Hints(storage, self.tickets.lookups, planner, stats, config.retain_quotas)
        self.engines: dict[str, Engine] = {}
        self.workers: dict[int, Worker] = {}
        self._schedulers: dict[int, Engine] = {}
        self._effects = effects

    def handle(self, peer: int, message: Message, now: float) -> None:
        if isinstance(message, protocol.Hello):
            self._greet(peer, message, now)
        elif peer in self._schedulers:
            self._from_scheduler(self._schedulers[peer], message, now)
        elif peer in self.workers:
            self._from_worker(self.workers[peer], message, now)
        else:
            raise ProtocolError("the first message must be a hello")

    def finish(self, op: Op, now: float) -> None:
        self.storage.finish(op, now)

    def tick(self, now: float) -> None:
        self.storage.expire(now)
        self.transfers.tick(now)
        self.tickets.tick()
        self.promotion.tick(now)
        self.hints.tick(now)
        self.watches.tick(now)
        disk = self.storage.index.disk
        if self.stats.sizing.disk_bytes != disk.capacity and not self.storage.disks.recovering:
            self.storage.index.policy.resize(disk.ranking, disk.capacity)
            self.stats.sizing = self._new_sizing()

    def advance(self, now: float) -> bool:
        """Do a slice of each kind of work that is due. True if there may be more."""
        self.storage.ram.making_room = False
        self.chores.advance()
        more = self.tickets.advance(now)
        more |= self.promotion.advance(now)
        # Reserving comes before any slot is allocated, or what was just asked for could be evicted.
        more |= self.planner.budget.balance()
        more |= self.transfers.advance(now)
        more |= self.planner.read(now)
        more |= self.storage.advance(now)
        more |= self.watches.advance(now)
        return (
            more or self.planner.budget.changed or self.storage.ram.making_room or bool(self.chores)
        )

    def clear(self, tiers: Collection[str], now: float) -> None:
        """It takes effect at once. The memory is freed by `advance`, and the disks' space later."""
        if "ram" in tiers:
            self.promotion.clear(now)
            self.transfers.stores.clear()
            self.storage.ram.devices.clear()
        if "remote" in tiers:
            self.watches.forget_remote()
        self.storage.clear(tiers)

    def begin_erasure(self, tenant: Tenant) -> None:
        """Until its end, nothing of the tenant's is served, stored or recovered."""
        tenant.erasures += 1
        self.hints.retentions.release_all(tenant)
        self.watches.forget_remote(tenant)
        self.storage.erase(tenant)
        self._tell_erased(tenant)

    def end_erasure(self, tenant: Tenant) -> None:
        tenant.erasures -= 1
        self._tell_erased(tenant)

    def set_limits(self, limits: Limits, now: float) -> None:
        self.storage.set_limits(limits, now)
        retentions = self.hints.retentions
        retentions.quotas = limits.retain_quotas
        for tenant in list(retentions.accounts):
            retentions.fit(tenant)

    def holds_pins(self, peer: int) -> bool:
        return peer in self.workers and self.workers[peer].pins > 0

    def disconnect(self, peer: int, now: float) -> None:
        """The peer has closed its socket or died, so none of its copies is running."""
        if peer in self._schedulers:
            engine = self._schedulers[peer]
            self._drop_scheduler(engine, now)
        elif peer in self.workers:
            worker = self.workers.pop(peer)
            self.transfers.disconnect(worker, now)
            engine = worker.engine
            del engine.workers[peer]
        else:
            return
        self._reshape(engine)
        if engine.scheduler is None and not engine.workers:
            del self.engines[engine.id]

    def _tell_erased(self, tenant: Tenant) -> None:
        self.storage.index.tenants.note_erasure(tenant, self.storage.ages.unix_time)
        for peer in self._schedulers:
            self._effects.send(peer, protocol.Erased(tenant.id, tenant.erased_at))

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
            self._drop_scheduler(engine, now)  # its old connection's end may not have been read yet
            engine.name = self._free_name(hello.name) if hello.is_unnamed else hello.name
            engine.scheduler, engine.hello, engine.joined = peer, hello, now
            self._schedulers[peer] = engine
            self.stats.of_engine(engine.name)
        self._reshape(engine)

    def _free_name(self, name: str) -> str:
        """Engines of one name are numbered, and a restarted one takes the number that is free."""
        taken = {engine.name for engine in self._schedulers.values()}
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)

    def _drop_scheduler(self, engine: Engine, now: float) -> None:
        if engine.scheduler is not None:
            del self._schedulers[engine.scheduler]
            self.watches.end(engine)
            self.tickets.close_all(engine, now)
            if engine.hello and engine.hello.device_tokens:
                self.chores.add(self._forget_device(engine))
            engine.scheduler = engine.hello = None

    def _forget_device(self, engine: Engine) -> Chore:
        devices = self.storage.ram.devices
        prefix_hashes = list(devices.copies)
        while prefix_hashes:
            self.watches.note(devices.remove(prefix_hashes[-_FORGOTTEN_PER_SLICE:], engine.id))
            del prefix_hashes[-_FORGOTTEN_PER_SLICE:]
            yield

    def _reshape(self, engine: Engine) -> None:
        engine.reshape(self.config.chunk_size, self.storage.index)
        self.tickets.workers_changed(engine)

    def _from_scheduler(self, engine: Engine, message: Message, now: float) -> None:
        match message:
            case protocol.Lookup():
                self._decide_write_back(engine)
                self.tickets.look_up(engine, message, now)
            case protocol.Refresh():
                self.tickets.refresh(engine, message, now)
            case protocol.Started():
                self.tickets.start(engine, message, now)
            case protocol.Close():
                self.tickets.close(engine, message, now)
            case protocol.Stalled():
                self.stats.of_engine(engine.name).stall_seconds += message.seconds
            case protocol.OnDevice():
                ticket = self.tickets.get(engine, message.ticket)
                visit = ticket.visit if ticket and ticket.visit else Visit(now)
                self.storage.ram.devices.add(message.prefix_hashes, DeviceCopy(engine.id, visit))
            case protocol.OffDevice():
                self.watches.note(self.storage.ram.devices.remove(message.prefix_hashes, engine.id))
            case protocol.Watch():
                self.watches.begin(engine, message, now)
            case protocol.Hint():
                self.hints.take(engine, message, now)
            case _:
                raise ProtocolError(f"{type(message).__name__} is not a scheduler's message")

    def _decide_write_back(self, engine: Engine) -> None:
        config = self.config
        if config.disks or not config.write_back:
            return
        device_bytes = engine.device_bytes * len(self._schedulers)
        engine.writes_back = device_bytes >= config.pool_bytes * _LEAST_DEVICES
        if engine.writes_back and device_bytes > self.stats.sizing.device_bytes:
            self.stats.sizing = self._new_sizing(device_bytes)

    def _from_worker(self, worker: Worker, message: Message, now: float) -> None:
        match message:
            case protocol.Transfer():
                ticket = self.tickets.get(worker.engine, message.ticket)
                job = self.transfers.begin(worker, message, ticket, now)
                if ticket and isinstance(message, protocol.Load):
                    self.tickets.begin_load(ticket, job.steps, now)
            case protocol.Copied():
                self.transfers.copied(worker, message, now)
            case protocol.End():
                self.transfers.end(worker, message.job, now)
            case protocol.Withdraw():
                self.transfers.withdraw(worker)
            case _:
                raise ProtocolError(f"{type(message).__name__} is not a worker's message")

    def _new_sizing(self, device_bytes: int = 0) -> Sizing:
        index = self.storage.index
        return Sizing(index.policy, index.ram.capacity, index.disk.capacity, device_bytes)
