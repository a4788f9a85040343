"""A fake world around the real `Cache`: a pool, disks, a remote, sockets and a clock.

It knows what every page and file holds, and fails the test when the cache misuses one.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

from kvtier.core.cache import TICK_SECONDS, Cache
from kvtier.core.config import Config
from kvtier.core.index.entry import Chunk
from kvtier.core.index.pages import PAGE_BYTES, file_bytes, padded
from kvtier.core.index.shards import bits
from kvtier.core.tiers.disk import DiskState
from kvtier.core.tiers.ops import (
    Delete,
    Outcome,
    Probe,
    Read,
    Renew,
    Scan,
    StoredChunk,
    Wipe,
    Write,
)
from kvtier.protocol import TIERS
from kvtier.server.erase import is_clean, ops_of
from tests.support.recount import recount

HANG_UP = None
SCAN_CURSORS = 4


class Content(NamedTuple):
    key: bytes
    clears: int  # how many times everything had been cleared when its store began
    tenant: bytes = b""
    stored: float = 0.0  # when its request arrived


class Pool:
    def __init__(self, config):
        self.pages = [None] * (config.pool_bytes // PAGE_BYTES)
        self.users = {}  # whoever may be copying now -> (pages, whether it writes)
        self._segment_bytes = config.segment_bytes

    def enter(self, user, offset, size, writes):
        pages = range(offset // PAGE_BYTES, (offset + padded(size)) // PAGE_BYTES)
        assert offset % PAGE_BYTES == 0 and pages.stop <= len(self.pages)
        assert offset // self._segment_bytes == (offset + size - 1) // self._segment_bytes
        for other, other_writes in self.users.values():
            overlap = other.start < pages.stop and pages.start < other.stop
            assert not (overlap and (writes or other_writes)), "a slot is reused while in use"
        self.users[user] = pages, writes
        if writes:
            self.pages[pages.start : pages.stop] = [None] * len(pages)

    def write(self, user, content):
        pages, _ = self.users.pop(user)
        self.pages[pages.start : pages.stop] = [content] * len(pages)

    def read(self, user, key):
        pages, _ = self.users.pop(user)
        content, *others = set(self.pages[pages.start : pages.stop])
        assert content and content.key == key and not others, "wrong bytes"
        return content


class World:
    """Sizes are in pages. Nothing happens until `run`, or one of its single steps, is called."""

    def __init__(self, pages=16, segment=None, disks=1, files=200, remote=False, **config):
        self.config = Config(
            pool_bytes=pages * PAGE_BYTES,
            segment_bytes=(segment or pages) * PAGE_BYTES,
            disks=disks,
            disk_bytes=files * file_bytes(PAGE_BYTES) if disks else 0,
            remote_ttl=3600 if remote else None,
            **config,
        )
        self.now = 1000.0
        self.disks = [{} for _ in range(disks)]  # a file's name -> its content, None if corrupt
        self.unplugged = set()  # disks, by number
        self.was_unplugged = False  # one that comes back may bring more than the quota allows
        self.remote = {}
        self.engines = []
        self.clears = 0
        self.erasures = {}  # by tenant, when the latest that has ended began
        self._erasing = {}
        self.calm = False  # with no fault to blame, whatever is on disk has to load
        self.hangs = lambda op: False
        self.outcome = lambda op: Outcome.OK
        self.reads, self.writes = [], []  # keys, in the order that their I/O was started
        self.renewed = []  # keys
        self.deleted = []  # names
        self.undeletable = set()  # keys
        self._peers = itertools.count()
        self._start()
        self.run()

    def _start(self):
        self.pool = Pool(self.config)
        self.ops, self.jobs, self.receivers, self.mail = [], [], {}, {}
        self.cache = Cache(self.config, self, self.now)
        self.cache.storage.set_time(self.now)

    def restart(self):
        """As after kill -9."""
        for disk, tier in zip(self.disks, self.cache.storage.disks.tiers, strict=True):
            if tier.state is DiskState.WIPING or tier.deletions.voided:
                # No clear has been confirmed for the files that are left.
                disk.update({n: c._replace(clears=self.clears) for n, c in disk.items() if c})
        self._erasing.clear()
        self._start()

    @property
    def index(self):
        return self.cache.storage.index

    # What the cache does to the world.

    def send(self, peer, message):
        if peer in self.receivers:
            self.receivers[peer](message)

    def submit(self, op):
        self.ops.append(op)
        if isinstance(op, Read):
            self.reads.append(op.ref.key)
            self.pool.enter(op, op.ref.offset, op.ref.size, writes=True)
        for ref in op.refs if isinstance(op, Write) else ():
            self.writes.append(ref.key)
            self.pool.enter((op, ref), ref.offset, ref.size, writes=False)

    def move(self, source, target, size):
        self.pool.enter("move", source, size, writes=False)
        pages, _ = self.pool.users.pop("move")
        contents = self.pool.pages[pages.start : pages.stop]
        for offset in (source, target):
            self.pool.enter("move", offset, size, writes=True)
            pages, _ = self.pool.users.pop("move")
        self.pool.pages[pages.start : pages.stop] = contents

    def zero(self, offset, size):
        for start in range(padded(offset), offset + size, PAGE_BYTES):
            self.pool.enter("zero", start, PAGE_BYTES, writes=True)
            self.pool.write("zero", None)

    def record(self, *request):
        pass

    # Sockets.

    def connect(self, hello, receiver):
        peer = next(self._peers)
        self.receivers[peer] = receiver
        self.post(peer, hello)
        return peer

    def post(self, peer, message, on_delivery=None):
        if peer in self.receivers:
            self.mail.setdefault(peer, deque()).append((message, on_delivery))
        if message is HANG_UP:
            self.receivers.pop(peer, None)

    def deliver(self, peer):
        message, on_delivery = self.mail[peer].popleft()
        if not self.mail[peer]:
            del self.mail[peer]
        if on_delivery:
            on_delivery()
        if message is HANG_UP:
            self.cache.disconnect(peer, self.now)
        else:
            self.cache.handle(peer, message, self.now)

    # I/O and time.

    def complete(self, op):
        self.ops.remove(op)
        op.outcome = Outcome.LOST if op.tier in self.unplugged else self.outcome(op)
        remote = op.tier == len(self.disks)
        store = self.remote if remote else self.disks[op.tier]

        def name(ref):
            return ref.key if remote else ref._replace(offset=0)

        if isinstance(op, Delete):
            failed = op.outcome not in (Outcome.OK, Outcome.FULL)
            op.undeleted = [ref for ref in op.evicted if failed or ref.key in self.undeletable]
            gone = [name(ref) for ref in op.evicted if ref not in op.undeleted]
            self.deleted += [each for each in gone if store.pop(each, None)]
        if isinstance(op, Write):
            for ref in op.refs:
                content = self.pool.read((op, ref), ref.key)
                if op.outcome is Outcome.OK:
                    store[name(ref)] = content
        elif isinstance(op, Read):
            content = store.get(name(op.ref))
            if op.outcome is Outcome.OK and content is None:
                op.outcome = Outcome.CORRUPT if name(op.ref) in store else Outcome.MISSING
            self.pool.write(op, content if op.outcome is Outcome.OK else None)
        elif op.outcome is Outcome.OK:
            self._perform(op, store)
        self.cache.finish(op, self.now)

    def _age(self, content):
        return self.now - content.stored if content and self.config.max_age else 1.0

    def _perform(self, op, store):
        if isinstance(op, Probe):
            op.found = {
                key: self._age(store[key]) for row in op.rows for key in row if key in store
            }
        elif isinstance(op, Renew):
            keys = [ref.key for row in op.rows for ref in row]
            self.renewed += keys
            op.missing = set(keys) - store.keys()
        elif isinstance(op, Wipe):
            store.clear()
        elif isinstance(op, Scan):
            names = [name for name in store if name.key[0] % SCAN_CURSORS == op.cursor]
            op.found = [
                StoredChunk(*name[:3], self._age(store[name]), name.tenant) for name in names
            ]
            op.cursor = op.cursor + 1 if op.cursor + 1 < SCAN_CURSORS else None

    def tick(self, seconds=TICK_SECONDS):
        self.now += seconds
        self.cache.storage.set_time(self.now)
        self.cache.tick(self.now)
        self.cache.advance(self.now)

    def clear(self, *tiers):
        self.cache.clear(tiers or TIERS, self.now)
        if not tiers:
            self.clears += 1
            for op in list(self.ops):
                if op.tier == len(self.disks) and isinstance(op, Write):
                    self.complete(op)
            self.remote.clear()

    def begin_erasure(self, tenant):
        if tenant not in self._erasing:
            self._erasing[tenant] = self.now
            self.cache.begin_erasure(self.index.tenants.get(tenant))

    def end_erasures(self):
        """Those for which the server's command would return now."""
        storage = self.cache.storage
        for name in list(self._erasing):
            tenant = self.index.tenants.get(name)
            if self.index.sweeps or not all(is_clean(disk, tenant) for disk in storage.disks.tiers):
                continue
            if storage.remote and ops_of(tenant, storage.remote):
                continue
            self.remote = {key: c for key, c in self.remote.items() if not c or c.tenant != name}
            assert not [n for disk in self.disks for n in disk if n.tenant == name], (
                "a file is left"
            )
            self.erasures[name] = self._erasing.pop(name)
            self.cache.end_erasure(tenant)
            self.tick(0.001)  # later requests are known by their time

    def erase(self, tenant):
        self.begin_erasure(tenant)
        self.run()
        self.end_erasures()
        assert not self._erasing
        self.run(TICK_SECONDS)

    def oldest(self, tenant):
        """Nothing that was stored by then may be served."""
        limit = self.config.max_age or math.inf
        return max(self.erasures.get(tenant, -math.inf), self.now - limit)

    def step_cache(self):
        """Gives how many slices it took."""
        while self.mail:
            self.deliver(next(iter(self.mail)))
        for slices in range(1, 100_000):
            if not self.cache.advance(self.now):
                return slices
        raise AssertionError("the cache spins")

    def step(self):
        """Do one round of all that can be done without time passing. False if there was none."""
        busy = bool(self.mail)
        self.step_cache()
        for op in [op for op in self.ops if not self.hangs(op)]:
            busy = True
            self.complete(op)
        for job in list(self.jobs):
            busy |= job.work()
        return busy

    def run(self, seconds=0.0, tick=TICK_SECONDS):
        for ticks_left in range(round(seconds / tick), -1, -1):
            while self.step():
                pass
            if ticks_left:
                self.tick(tick)

    # What has to hold.

    def check_quotas(self):
        disks, quota = self.cache.storage.disks, self.config.disk_bytes
        assert self.index.ram.used <= self.config.pool_bytes
        # One disk may be written before another has been counted. The trim spares held files.
        counted_late = len(self.disks) > 1 and any(tier.bytes_at_start for tier in disks.tiers)
        if counted_late and disks.used > quota:
            self.step_cache()
        trim_waits = counted_late and not list(self.index.disk.ranking)
        on_disk = sum(file_bytes(name.size) for disk in self.disks for name in disk)
        settled = all(tier.state is DiskState.READY and not tier.deletions for tier in disks.tiers)
        if settled and not (self.index.sweeps or self.was_unplugged or trim_waits):
            assert disks.used <= quota and on_disk <= quota, "over the quota"

    def check_nothing_leaked(self):
        """Call once all requests have ended. It waits for hand-offs to expire."""
        self.hangs, self.outcome = lambda op: False, lambda op: Outcome.OK
        self.unplugged.clear()
        self.undeletable.clear()
        self.run(40, tick=2)
        cache, storage = self.cache, self.cache.storage
        self.end_erasures()
        assert not self._erasing, "an erasure never ends"
        assert not (cache.hints.retentions.accounts or cache.hints.warming.running), "leaked hints"
        for forest in (self.index.ram, self.index.disk):
            assert not forest.shares.over_quota, "a tenant is over its quota"
        while cache.promotion.running:
            self.run(1, tick=1)
        assert not cache.tickets.count and not cache.tickets.handoffs.leases
        assert not any(worker.jobs or worker.pinned_bytes for worker in cache.workers.values())
        assert not (cache.transfers.ungranted or cache.planner.budget.shares or cache.chores)
        assert not cache.trails.leaves, "leaked trails"
        assert not (storage.holds.pins or storage.ram.fills or self.pool.users), "leaked pins"
        assert not any(tier.pending_writes for tier in storage.lower)
        assert not any(tier.deletions for tier in storage.disks.tiers)
        for entry in self.index:
            assert not entry.is_held, "leaked holds"
            assert entry.ram or entry.disk or entry.child or entry.windows, "leaked entries"
        recount(cache)
        assert storage.disks.used <= self.config.disk_bytes, "over the quota"
        indexed = set()
        for entry in self.index:
            for bit, file in zip(bits(entry.disk), entry.files, strict=True):
                indexed.add((file.disk, storage.lower[file.disk].ref(Chunk(entry, bit), 0)))
        files = {(number, name) for number, disk in enumerate(self.disks) for name in disk}
        assert files <= indexed, "leaked files"
        return indexed - files
