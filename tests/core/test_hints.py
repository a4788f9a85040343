"""Retaining, releasing and warming, in the fake world."""

import pytest

from kvtier import protocol
from kvtier.core.config import Quotas
from kvtier.core.index.pages import PAGE_BYTES
from tests.core.test_tenants import LOUD, QUIET, flood, hit, prompts
from tests.support.engines import FULL, WINDOW, Engine
from tests.support.world import World


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW)])
@pytest.mark.parametrize("end", ["release", "expiry"])
def test_a_prefix_is_kept_until_its_release_or_its_time(groups, end):
    engine = Engine(world := World(pages=40, disks=0, policy="lru"), groups=groups)
    engine.serve("abcd")
    engine.retain("abcd", seconds=100)
    engine.retain("abcd", seconds=1)  # it does not shorten the first
    flood(engine, 20, tenants=[b""])
    assert hit(engine, "abcd", b"") == 4
    if end == "release":
        engine.tell(protocol.Release(b"", "lease"))
    else:
        world.tick(100)
    flood(engine, 20, tenants=[b""])
    assert hit(engine, "abcd", b"") == 0
    world.check_nothing_leaked()


def test_a_name_is_its_tenants_own():
    engine = Engine(world := World(disks=0))
    engine.retain("abcd", tenant=QUIET)
    engine.tell(protocol.Release(LOUD, "lease"))
    assert world.cache.hints.retentions.size == 4 * PAGE_BYTES
    assert world.cache.stats.hints["unknown"] == 1


def test_past_its_budget_a_tenant_loses_its_oldest_and_no_others():
    world = World(pages=64, disks=0, policy="lru", retain_quotas=Quotas({"": 8 * PAGE_BYTES}))
    engine, ours = Engine(world), prompts(5, 4)
    engine.retain("abcd", tenant=QUIET)
    for prompt in ours:
        engine.serve(prompt, tenant=LOUD)
        engine.retain(prompt, name=prompt, tenant=LOUD)
    flood(engine)
    assert [hit(engine, prompt, LOUD) for prompt in ours] == [0, 0, 0, 4, 4]
    assert world.cache.hints.retentions.size == 12 * PAGE_BYTES
    assert world.cache.stats.hints["cut_short"] == 3


def test_all_tenants_together_retain_half_of_the_pool_at_most():
    engine = Engine(world := World(pages=40, retain_quotas=Quotas({"": 10**9})))
    for number, prompt in enumerate(prompts(10, 30)):
        engine.retain(prompt, tenant=b"user %03d" % number)
        assert world.cache.hints.retentions.size == 20 * PAGE_BYTES


def test_retention_gives_way_to_a_request_that_needs_the_room():
    engine = Engine(World(pages=16, disks=0))
    engine.serve("abcdefgh")
    engine.retain("abcdefgh")
    (long,) = prompts(1, 14)
    engine.serve(long)
    assert hit(engine, long, b"") == 14


@pytest.mark.parametrize("tiers", [{"disks": 1}, {"disks": 0, "remote": True}])
@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW)])
def test_a_prefix_is_warmed_when_it_is_due(tiers, groups):
    engine = Engine(world := World(**tiers), groups=groups)
    engine.serve("abcd", tenant=QUIET)
    engine.retain("abcd", seconds=20, tenant=QUIET)
    world.clear("ram")
    engine.die()  # a name outlives its engine
    world.run()
    engine.connect()
    engine.tell(protocol.Warm(QUIET, "lease", 2))
    world.run(1.5)
    assert not world.reads
    world.run(1)
    reads = len(world.reads)
    assert world.cache.stats.promoted == reads > 0
    request = engine.serve("abcd", tenant=QUIET)
    assert request.loaded == 4 and len(world.reads) == reads
    world.check_nothing_leaked()


@pytest.mark.parametrize("retained", [False, True])
def test_a_write_back_takes_the_place_only_of_what_is_worth_less(retained):
    engine = Engine(world := World(pages=8, disks=0, policy="lru"))
    old = engine.ask("abcd")
    for step in (old.begin, old.store):
        step()
        world.run()
    engine.tell(protocol.OnDevice(old.ticket, old.prefix_hashes))
    old.close()
    for prompt in ("efgh", "ijkl"):
        world.tick(1)
        engine.serve(prompt)
    if retained:
        engine.retain("abcd")
    old._transfer(protocol.Store, 0, 4, is_write_back=True)
    world.run()
    assert [hit(engine, each, b"") for each in ("abcd", "efgh")] == ([4, 0] if retained else [0, 4])
