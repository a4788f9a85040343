from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.eviction import POLICIES
from kvtier.core.eviction.base import Visit
from kvtier.core.eviction.lru import Lru
from kvtier.core.index.entry import Chunk, Slot
from kvtier.core.index.holds import Holds
from kvtier.core.index.index import Index
from kvtier.core.index.listener import IndexListener, Reason
from kvtier.core.index.shards import Shard, ShardSet, ShardTable, ShardTables
from kvtier.protocol import RAM
from kvtier.tools.simulate.replay import Replay
from tests.core import traffic
from tests.support.recount import recount_index

TABLE = ShardTable()
BIT = TABLE.add(Shard(b"", 1))


def prefixes(path):
    return [traffic.chain(path[: end + 1], 1)[0] for end in range(len(path))]


def store(index, prefix_hash, parent_hash, time=0):
    parent = parent_hash and index.entry(parent_hash, None, TABLE, Visit(time))
    entry = index.entry(prefix_hash, parent, TABLE, Visit(time))
    index.add_to_ram(entry, BIT, Slot(0, 1))
    return entry


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    policy=st.sampled_from(sorted(POLICIES)),
    ram=st.integers(0, 12),
    disk=st.integers(0, 30),
    steps=st.lists(st.tuples(st.floats(0, 1e6), st.text("abc", max_size=7)), max_size=40),
)
def test_tiers_hold_whole_prefixes_and_the_index_nothing_else(policy, ram, disk, steps):
    replay = Replay(POLICIES[policy](), ram, disk)
    index, now = replay.index, 0.0
    for gap, path in steps:
        now += gap
        replay.promote(now)
        replay.serve(traffic.request(now, prefixes(path)))

        entries = list(index)
        recount_index(index, entries)
        for forest in (index.ram, index.disk):
            held = set(filter(forest.mask, entries))
            assert len(held) <= forest.capacity
            assert {entry.parent for entry in held} - {None} <= held
            assert all(index.get(key) in held for key in prefixes(path)[: forest.capacity])
        assert all((entry.ram or entry.disk) and not entry.is_held for entry in entries)


def test_a_released_prefix_that_no_tier_has_is_forgotten():
    index = Index(Lru(), 10, 0)
    holds = Holds(index, None)
    hold = holds.keep(None, index.path([b"parent", b"child"], TABLE, Visit(0)))
    assert len(list(index)) == 2
    holds.release(hold)
    assert not list(index)


def test_a_child_may_arrive_before_its_parent():
    index = Index(Lru(), 10, 0)
    child = store(index, b"child", b"parent", time=5)
    store(index, b"parent", None, time=0)
    assert index.ram.ranking.worst(6) is child


def test_parents_never_form_a_cycle():
    index = Index(Lru(), 10, 0)
    first, second = store(index, b"a", b"b"), store(index, b"b", b"a")
    assert (first.parent, second.parent) == (second, None)


def test_a_reserved_tail_gives_up_its_nearest_idle_ancestor_but_not_to_a_store():
    index = Index(Lru(), 10, 0)
    _, middle, tail = store(index, b"a", None), store(index, b"b", b"a"), store(index, b"c", b"b")
    hold = Holds(index, None).reserve(None, Chunk(tail, BIT))
    assert index.ram.ranking.worst(0) is None
    assert index.last_resort.victim(store=hold) is None
    assert index.last_resort.victim(store=None) is middle


def test_listeners_hear_of_each_chunk_that_comes_and_goes():
    class Notes(IndexListener):
        def added(self, *news):
            heard.append(news)

        removed = added

    index, heard = Index(Lru(), 10, 0), []
    index.listen(Notes())
    Holds(index, None).keep(None, index.path([b"a"], TABLE, Visit(0)))
    entry = store(index, b"a", None)
    index.remove_from_ram(entry, BIT, Reason.EVICTED)
    assert heard == [(entry, BIT, RAM), (entry, BIT, RAM, Reason.EVICTED)]


def test_a_sweep_changes_each_entry_once_and_at_its_first_use():
    index, changed = Index(Lru(), 1000, 0), []
    entries = [store(index, key, None) for key in traffic.chain("a", 500)]
    chore = index.sweep(changed.append)
    next(chore)
    late = next(entry for entry in entries if entry not in changed)
    index.catch_up(late)
    assert changed[-1] is late and len(changed) < 200
    list(chore)
    assert sorted(map(id, changed)) == sorted(map(id, entries))


def test_unrelated_shards_leave_masks_short():
    tables = ShardTables()
    shards = [Shard(number.to_bytes(8), 4096) for number in range(10_000)]
    assert max(ShardSet([each], False)[tables.table_for(each)] for each in shards) < 1 << 64


def test_an_entry_prints_without_its_neighbours():
    index = Replay(Lru(), 10, 0).index
    store(index, b"a", None)
    entry = store(index, b"b", b"a")
    store(index, b"c", b"b")
    assert repr(entry) == "Entry(62, ram=0b1, disk=0b0)"
