"""Promotion in the cache that serves, with a disk that finishes its work at each tick."""

from kvtier.core.core import TICK_SECONDS, Cache
from kvtier.core.io import Op, Read
from kvtier.core.storage import Config
from tests.core import traffic

CHUNK = 4096
USERS, LENGTH = 30, 8
TICKS_A_TURN = 10


class Node:
    """Users take turns, and RAM holds half of them."""

    def __init__(self) -> None:
        ram = USERS * LENGTH * CHUNK // 2
        config = Config(pool_bytes=ram, segment_bytes=ram, disks=1, disk_bytes=10 * ram)
        self.now = 0.0
        self.ops: list[Op] = []
        self.cache = Cache(config, self, self.now)

    def submit(self, op: Op) -> None:
        self.ops.append(op)

    def move(self, source: int, target: int, size: int) -> None:
        pass

    def wait(self, ticks: int, reads_finish: bool = True) -> None:
        for _ in range(ticks):
            self.now += TICK_SECONDS
            for op in [op for op in self.ops if reads_finish or not isinstance(op, Read)]:
                self.ops.remove(op)
                self.cache.finish(op, self.now)
            self.cache.tick(self.now)

    def ask(self, user: int) -> int:
        """Bring a user's chain into RAM. Gives the chunks that were there already."""
        storage, keys = self.cache.storage, traffic.chain(user, LENGTH)
        visit = storage.index.visit(keys, CHUNK, self.now)
        prefix_hashes = zip(keys, [None, *keys], strict=False)
        chunks = [storage.index.claim(key, CHUNK, parent, visit) for key, parent in prefix_hashes]
        cold = [chunk for chunk in chunks if chunk.slot is None]
        for chunk in cold:
            if chunk not in storage.ram.filling:
                slot = storage.ram.allocate(CHUNK, self.now)
                storage.install(chunk, slot, self.now)
                storage.ram.unpin(slot)
        storage.index.release(chunks)
        return LENGTH - len(cold)

    def round(self) -> float:
        hits = 0
        for user in range(USERS):
            hits += self.ask(user)
            self.wait(TICKS_A_TURN)
        return hits / (USERS * LENGTH)


def test_chains_that_return_on_a_rhythm_are_in_ram_by_then():
    node = Node()
    *_, in_ram = [node.round() for _ in range(5)]
    assert in_ram > 0.9
    assert 0 < node.cache.ledger.promoted < 4 * USERS * LENGTH


def test_cleared_ram_stays_empty_until_requests_come():
    node = Node()
    for _ in range(4):
        node.round()
    node.cache.clear(["ram"], node.now)
    node.wait(USERS * TICKS_A_TURN)
    assert node.cache.storage.index.ram.count == 0


def test_promotion_lets_go_of_its_chunks_when_reads_hang():
    node = Node()
    for _ in range(3):
        node.round()
    node.wait(95, reads_finish=False)  # just short of the reads' own timeout
    reading = {op.chunk for op in node.ops if isinstance(op, Read)}
    chunks = node.cache.storage.index.chunks.values()
    assert reading
    assert {chunk for chunk in chunks if chunk.claims or chunk.staged} == reading
