"""The disk tier: what is written where, and what is deleted to stay within the quota."""

from collections import Counter
from collections.abc import Iterable

from kvtier.core.admission import WriteBudget
from kvtier.core.allocator import PAGE_BYTES, padded
from kvtier.core.chunk import Chunk, Visit
from kvtier.core.index import Index
from kvtier.core.io import ChunkRef, Delete, Op, Outcome, Outside, Queue, Write
from kvtier.core.ledger import Ledger, Reason
from kvtier.core.ram import WRITE_LAG_SECONDS, Ram

READ_DEPTH = 6
WRITE_DEPTH = 3
_YIELD_TO_READS_SECONDS = 0.5
_FULL_SECONDS = 60.0
_DELETE_BATCH = 64
_DELETE_AGAIN_SECONDS = 2.0


def file_bytes(size: int) -> int:
    return PAGE_BYTES + padded(size)


class Disks:
    def __init__(
        self,
        count: int,
        budget: WriteBudget | None,
        index: Index,
        ram: Ram,
        ledger: Ledger,
        outside: Outside,
    ) -> None:
        self.queues = [Queue(n, READ_DEPTH, WRITE_DEPTH, outside) for n in range(count)]
        self.used = 0  # files with their headers, and those being written
        self._budget = budget
        self._index = index
        self._ram = ram
        self._ledger = ledger
        self._writing: set[Chunk] = set()
        self._doomed: list[list[ChunkRef]] = [[] for _ in range(count)]  # not yet given to a thread
        self._undeleted: list[
            tuple[int, ChunkRef]
        ] = []  # their deletion failed, and is tried again
        self._retry_at = 0.0
        self._deleting: Counter[tuple[int, bytes]] = Counter()
        self._room = (0, 0.0)  # what the file system had room for when it filled, and until when
        self._turn = 0

    @property
    def pending(self) -> int:
        return len(self._ram.for_disk) + len(self._writing)

    @property
    def deleting(self) -> int:
        """Files that are to go."""
        return len(self._deleting)

    @property
    def undeleted(self) -> int:
        """Of those, the ones that wait for another try."""
        return len(self._undeleted)

    def recover(self, files: Iterable[tuple[int, ChunkRef, float]], now: float) -> None:
        """Index the files that an earlier server left, given with their disk and their age."""
        index = self._index
        visits: dict[int, Visit] = {}
        for disk, ref, age in sorted(files, key=lambda file: -file[2]):
            visit = visits.get(int(age)) or visits.setdefault(int(age), Visit(now - age))
            chunk = index.claim(ref.key, ref.size, ref.parent or None, visit)
            if chunk.disk is None and ChunkRef.of(chunk) == ref:
                chunk.disk, chunk.visit = disk, visit
                self.used += file_bytes(ref.size)
                index.disk.add(chunk)
            else:
                self._doom(disk, ref)
            index.release([chunk])
        self._make_room(0, now)

    def offer(self, chunk: Chunk, now: float) -> None:
        """Queue a chunk that is in RAM, unless it is on disk already or not worth the write."""
        if not self.queues or chunk.slot is None or self._has_or_will_have(chunk):
            return
        if self._budget is not None:
            parent = chunk.parent
            if parent is not None and parent.slot and not self._has_or_will_have(parent):
                return
            worth = self._index.policy.worth(chunk.visit, now)
            if not self._budget.admit(file_bytes(chunk.size), worth, now):
                return
        self._ram.for_disk[chunk] = now

    def advance(self, now: float) -> None:
        waiting = self._ram.for_disk
        while waiting and (queue := self._queue_for_write(now)):
            chunk = next(iter(waiting))
            clash = (queue.number, chunk.key) in self._deleting  # the new file could be deleted
            if clash and self._ram.write_lag(now) < WRITE_LAG_SECONDS:
                break
            del waiting[chunk]
            if not clash:
                self._write(chunk, queue, now)
        if waiting and not any(self._writable(queue, now) for queue in self.queues):
            waiting.clear()  # they are offered again when they are next used
        if self._undeleted and now >= self._retry_at:
            for disk, ref in self._undeleted:
                self._doomed[disk].append(ref)
            self._undeleted.clear()
        for queue in self.queues:
            if self._doomed[queue.number] and not any(
                map(_is_delete, queue.running | queue.overdue)
            ):
                queue.start(Delete(self._take_doomed(queue), queue=queue.number, started=now))

    def finish(self, op: Write | Delete, now: float) -> None:
        if op.evicted and op.outcome is Outcome.ERROR:
            self._undeleted += [(op.queue, ref) for ref in op.evicted]
            self._retry_at = now + _DELETE_AGAIN_SECONDS
        else:
            for name in [(op.queue, ref.key) for ref in op.evicted]:
                self._deleting[name] -= 1
                if not self._deleting[name]:
                    del self._deleting[name]
        if isinstance(op, Delete):
            return
        queue = self.queues[op.queue]
        ((chunk, slot),) = op.held
        self._writing.remove(chunk)
        if op.outcome is Outcome.OK and not op.void:
            queue.failures = 0
            chunk.disk = op.queue
            self._index.disk.add(chunk)
        else:
            self.used -= file_bytes(chunk.size)
            if op.outcome is Outcome.OK:
                self._doom(op.queue, op.refs[0])
            else:
                self._write_failed(op, queue, now)
        self._ram.unpin(slot)
        self._index.release([chunk])

    def drop(self, chunk: Chunk, reason: Reason) -> None:
        disk, chunk.disk = chunk.disk, None
        if disk is None:
            return
        self._doom(disk, ChunkRef.of(chunk))
        self.used -= file_bytes(chunk.size)
        self._index.disk.remove(chunk)
        if chunk.slot is None:
            self._ledger.note_gone(chunk.key, reason)
            self._index.prune(chunk)

    def _has_or_will_have(self, chunk: Chunk) -> bool:
        return chunk.disk is not None or chunk in self._ram.for_disk or chunk in self._writing

    def _writable(self, queue: Queue, now: float) -> bool:
        return now >= queue.paused_until and len(queue.overdue) < WRITE_DEPTH

    def _queue_for_write(self, now: float) -> Queue | None:
        """The disks take turns, so that a prefix is later read from all of them at once."""
        overdue = self._ram.write_lag(now) > _YIELD_TO_READS_SECONDS
        for _ in self.queues:
            self._turn = (self._turn + 1) % len(self.queues)
            queue = self.queues[self._turn]
            depth = 1 if queue.failures else queue.write_depth
            free = queue.writes.running < depth and (overdue or not queue.reads.running)
            if free and self._writable(queue, now):
                return queue
        return None

    def _write(self, chunk: Chunk, queue: Queue, now: float) -> None:
        slot, size = chunk.slot, file_bytes(chunk.size)
        if slot is None or not self._make_room(size, now, chunk.visit):
            return
        evicted = self._take_doomed(queue)
        chunk.claims += 1
        self._ram.pin(slot)
        self._writing.add(chunk)
        self.used += size
        refs, held = [ChunkRef.of(chunk, slot)], [(chunk, slot)]
        queue.start(Write(refs, held, evicted, queue=queue.number, started=now))

    def _write_failed(self, op: Write, queue: Queue, now: float) -> None:
        if op.outcome is Outcome.FULL and len(self.queues) == 1:
            # The file system is smaller than the quota: recycle the room that we have.
            self._room = (self.used, now + _FULL_SECONDS)
        elif op.outcome is Outcome.FULL:
            victim = self._index.disk.worst_tail(now, lambda c: c.disk == op.queue and not c.claims)
            if victim is not None:
                self.drop(victim, Reason.EVICTED)
        queue.pause(now)
        chunk, _ = op.held[0]
        if chunk.slot is not None and not op.void:
            self._ram.for_disk[chunk] = now  # another disk may take it

    def _make_room(self, size: int, now: float, spare: Visit | None = None) -> bool:
        room, until = self._room
        quota = room if now < until and room >= size else self._index.disk.capacity
        while size <= quota < self.used + size:
            victim = self._index.disk.worst_tail(
                now, lambda chunk: not chunk.claims and chunk.visit is not spare
            )
            if victim is None:
                break
            self._ledger.evictions["disk"] += 1
            self.drop(victim, Reason.EVICTED)
        return self.used + size <= quota

    def _doom(self, disk: int, ref: ChunkRef) -> None:
        self._doomed[disk].append(ref)
        self._deleting[disk, ref.key] += 1

    def _take_doomed(self, queue: Queue) -> list[ChunkRef]:
        doomed = self._doomed[queue.number]
        batch, doomed[-_DELETE_BATCH:] = doomed[-_DELETE_BATCH:], []
        return batch


def _is_delete(op: Op) -> bool:
    return isinstance(op, Delete)
