from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.chunk import Chunk, Slot, Visit
from kvtier.core.eviction import POLICIES
from kvtier.core.eviction.lru import Lru
from kvtier.core.index import Index
from kvtier.tools.simulate.replay import Cache
from tests.core import traffic


def prefixes(path: str) -> list[bytes]:
    return [traffic.chain(path[: end + 1], 1)[0] for end in range(len(path))]


def store(index: Index, key: bytes, parent: bytes | None, time: float = 0) -> Chunk:
    chunk = index.claim(key, 1, parent, Visit(time))
    chunk.slot = Slot(0, 1)
    index.ram.add(chunk)
    index.release([chunk])
    return chunk


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    policy=st.sampled_from(sorted(POLICIES)),
    ram=st.integers(0, 12),
    disk=st.integers(0, 30),
    steps=st.lists(st.tuples(st.floats(0, 1e6), st.text("abc", max_size=7)), max_size=40),
)
def test_tiers_hold_whole_prefixes_and_the_index_nothing_else(policy, ram, disk, steps):
    cache = Cache(POLICIES[policy](), ram, disk)
    index, now = cache.index, 0.0
    for gap, path in steps:
        now += gap
        cache.promote(now)
        cache.serve(traffic.request(now, prefixes(path)))

        chunks = list(index.chunks.values())
        for tier in (index.ram, index.disk):
            held = set(filter(tier.holds, chunks))
            parents = {chunk.parent for chunk in held} - {None}
            assert tier.used == tier.count == len(held) <= tier.capacity
            assert parents <= held
            assert all(index.chunks[key] in held for key in prefixes(path)[: tier.capacity])
            offered = set()
            assert tier.worst_tail(now, offered.add) is None
            assert offered == held - parents
        for chunk in chunks:
            assert not chunk.claims
            assert index.ram.holds(chunk) or index.disk.holds(chunk)
            assert chunk.children == sum(other.parent is chunk for other in chunks)


def test_a_released_chain_that_no_tier_holds_is_forgotten():
    index = Index(Lru(), 10, 0)
    child = index.claim(b"child", 1, b"parent", Visit(0))
    assert set(index.chunks) == {b"parent", b"child"}
    index.release([child])
    assert not index.chunks


def test_a_child_may_arrive_before_its_parent():
    index = Index(Lru(), 10, 0)
    child = store(index, b"child", b"parent", time=5)
    store(index, b"parent", None, time=0)
    assert index.ram.worst_tail(6, lambda chunk: True) is child


def test_parents_never_form_a_cycle():
    index = Index(Lru(), 10, 0)
    first, second = store(index, b"a", b"b"), store(index, b"b", b"a")
    assert (first.parent, second.parent) == (second, None)


def test_a_busy_tail_gives_up_its_nearest_idle_ancestor():
    index = Index(Lru(), 10, 0)
    _, middle, tail = store(index, b"a", None), store(index, b"b", b"a"), store(index, b"c", b"b")
    assert index.ram.worst_tail(0, lambda chunk: chunk is not tail) is None
    assert index.ram.behind_busy_tail(lambda chunk: chunk is not tail) is middle
