"""A fake world around the real `Cache`: a pool, disks, a remote, sockets and a clock.

It knows what every page and file holds, and fails the test when the cache misuses one.
"""

import itertools
from collections import Counter, deque
from typing import NamedTuple

from kvtier.core.allocator import PAGE_BYTES, padded
from kvtier.core.core import TICK_SECONDS, Cache
from kvtier.core.disks import file_bytes
from kvtier.core.io import REMOTE_QUEUE, Delete, Outcome, Probe, Read, Write
from kvtier.core.storage import Config
from kvtier.protocol import TIERS

HANG_UP = None


class Content(NamedTuple):
    key: bytes
    clears: int  # how many times everything had been cleared when its store began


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
        self.remote = {}
        self.engines = []
        self.clears = 0
        self.calm = False  # with no fault to blame, whatever is on disk has to load
        self.hangs = lambda op: False
        self.outcome = lambda op: Outcome.OK
        self.reads, self.writes = [], []  # keys, in the order that their I/O was started
        self._peers = itertools.count()
        self._start()

    def _start(self):
        self.pool = Pool(self.config)
        self.ops, self.jobs, self.receivers, self.mail = [], [], {}, {}
        self.cache = Cache(self.config, self, self.now)
        files = [(number, name, 1.0) for number, disk in enumerate(self.disks) for name in disk]
        self.cache.recover(files, self.now)

    def restart(self):
        """As after kill -9."""
        if self.cache.storage.disks.deleting or any(op.void for op in self.ops):
            for disk in self.disks:  # no clear has been confirmed for the files that are left
                disk.update({n: c._replace(clears=self.clears) for n, c in disk.items() if c})
        self._start()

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
        op.outcome = self.outcome(op)
        remote = op.queue == REMOTE_QUEUE
        store = self.remote if remote else self.disks[op.queue]

        def name(ref):
            return ref.key if remote else ref._replace(offset=0)

        if isinstance(op, Write | Delete) and op.outcome is not Outcome.ERROR:
            for ref in op.evicted:
                store.pop(name(ref), None)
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
        elif isinstance(op, Probe) and op.outcome is Outcome.OK:
            op.found = {key for row in op.rows for key in row if key in store}
        self.cache.finish(op, self.now)

    def tick(self, seconds=TICK_SECONDS):
        self.now += seconds
        self.cache.tick(self.now)

    def clear(self, *tiers):
        self.cache.clear(tiers or TIERS, self.now)
        if not tiers:
            self.clears += 1
            for op in [op for op in self.ops if op.queue == REMOTE_QUEUE and isinstance(op, Write)]:
                self.complete(op)
            self.remote.clear()

    def step_cache(self):
        while self.mail:
            self.deliver(next(iter(self.mail)))
        self.cache.advance(self.now)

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
        storage, quota = self.cache.storage, self.config.disk_bytes
        assert storage.index.ram.used <= self.config.pool_bytes
        on_disk = sum(file_bytes(name.size) for disk in self.disks for name in disk)
        assert storage.disks.used <= quota, "over the quota"
        assert storage.disks.deleting or on_disk <= quota, "over the quota"

    def check_nothing_leaked(self):
        """Call once all requests have ended. It waits for hand-offs to expire."""
        self.hangs, self.outcome = lambda op: False, lambda op: Outcome.OK
        self.run(40, tick=2)
        cache, storage = self.cache, self.cache.storage
        while cache.promotion.streams:
            self.run(1, tick=1)
        assert not any(cache.tickets.open.values()) and not cache.tickets.handoffs.leases
        assert not any(worker.jobs or worker.pinned_bytes for worker in cache.workers.values())
        assert not (cache.transfers.loads or cache.transfers.stores or list(cache.planner))
        assert not (storage.ram.pins or storage.ram.filling or self.pool.users), "leaked pins"
        assert not (storage.disks.pending or storage.disks.deleting)
        chunks = storage.index.chunks.values()
        children = Counter(chunk.parent for chunk in chunks)
        for chunk in chunks:
            assert not (chunk.claims or chunk.staged), "leaked claims"
            assert chunk.children == children[chunk]
            assert chunk.slot or chunk.disk is not None or chunk.children, "leaked entries"
        in_ram = [chunk for chunk in chunks if chunk.slot]
        assert {chunk.slot for chunk in in_ram} == set(storage.ram.allocator.slots.values())
        assert storage.index.ram.used == sum(chunk.size for chunk in in_ram)
        on_disk = {(chunk.disk, chunk.key): chunk for chunk in chunks if chunk.disk is not None}
        assert storage.disks.used == sum(file_bytes(chunk.size) for chunk in on_disk.values())
        files = {(number, name.key) for number, disk in enumerate(self.disks) for name in disk}
        assert files <= on_disk.keys(), "leaked files"
        return on_disk.keys() - files
