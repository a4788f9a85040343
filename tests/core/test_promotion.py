"""Promotion in the cache that serves."""

import pytest

from kvtier.core.tiers.ops import Read
from tests.support.engines import FULL, WINDOW, Engine
from tests.support.world import World

USERS, LENGTH = 30, 8
TURN_SECONDS = 0.5


def half_in_ram(shards=1, groups=(FULL,)):
    chunks = USERS * shards * (LENGTH + 2 * (WINDOW in groups))
    return Engine(World(pages=chunks // 2, files=5 * chunks), shards=shards, groups=groups)


def take_turns(engine):
    """Gives the share of the positions that were wholly in RAM at arrival."""
    ready = 0
    for user in range(USERS):
        reads = len(engine.world.reads)
        engine.world.hangs = lambda op: isinstance(op, Read)
        request = engine.ask(chr(65 + user) * LENGTH)
        ready += request.result.ready
        assert request.result.ready < LENGTH or len(engine.world.reads) == reads
        engine.world.hangs = lambda op: False
        request.finish()
        engine.world.run(TURN_SECONDS, tick=0.1)
    return ready / (USERS * LENGTH)


@pytest.mark.parametrize("shape", [{}, {"shards": 2, "groups": (FULL, WINDOW)}])
def test_prefixes_that_return_on_a_rhythm_are_in_ram_by_then(shape):
    engine = half_in_ram(**shape)
    *_, in_ram = [take_turns(engine) for _ in range(5)]
    assert in_ram > 0.9
    assert 0 < engine.world.cache.stats.promoted < 4 * engine.world.index.disk.chunks


def test_cleared_ram_stays_empty_until_requests_come():
    engine = half_in_ram()
    for _ in range(4):
        take_turns(engine)
    engine.world.clear("ram")
    engine.world.run(USERS * TURN_SECONDS)
    assert engine.world.index.ram.chunks == 0


def test_promotion_lets_go_of_its_chunks_when_reads_hang():
    engine = half_in_ram()
    world = engine.world
    for _ in range(3):
        take_turns(engine)
    world.hangs = lambda op: isinstance(op, Read)
    world.run(4.75)  # just short of the reads' own timeout
    reading = {op.pin.entries[0] for op in world.ops}
    assert reading
    assert {entry for entry in world.index if entry.is_held} == reading
