"""Shares, quotas, erasure and the age limit, in the fake world."""

import random

import pytest

from kvtier import protocol
from kvtier.core.config import Limits, Quotas
from kvtier.core.index.pages import PAGE_BYTES, file_bytes
from kvtier.core.stats.tenants import MOST_NAMED
from kvtier.core.tiers.ops import Read, Write
from tests.support.engines import FULL, WINDOW, Engine, on_disk
from tests.support.world import World

QUIET, LOUD = b"is quiet", b"is loud!"
FILE = file_bytes(PAGE_BYTES)


def prompts(count, length, seed=0):
    rng = random.Random(seed)
    return ["".join(chr(rng.randrange(256, 50_000)) for _ in range(length)) for _ in range(count)]


def hit(engine, prompt, tenant):
    request = engine.ask(prompt, tenant=tenant)
    request.close()
    engine.world.run()
    return request.result.hit


def used(world, tier, tenant):
    return getattr(world.index, tier).shares.used(world.index.tenants.get(tenant))


def flood(engine, count=60, length=8, tenants=(LOUD,), times=1):
    for number, prompt in enumerate(prompts(count, length, seed=1)):
        for _ in range(times):
            engine.serve(prompt, tenant=tenants[number % len(tenants)])
        engine.world.tick(1)


@pytest.mark.fault(24)
@pytest.mark.parametrize("policy", ["reuse", "lru"])
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"times": 3},  # which the policy takes for worth keeping
        {"count": 6, "length": 100},  # each longer than the tier
        {"count": 200, "length": 3, "tenants": [b"loud %03d" % n for n in range(3)]},
    ],
)
@pytest.mark.parametrize("tiers", [{"pages": 80, "disks": 0}, {"pages": 12, "files": 80}])
def test_a_quiet_tenant_keeps_its_hits_through_a_flood(policy, kind, tiers):
    engine = Engine(World(policy=policy, **tiers))
    for prompt in (ours := prompts(4, 4)):
        engine.serve(prompt, tenant=QUIET)
    flood(engine, **kind)
    assert [hit(engine, prompt, QUIET) for prompt in ours] == [4] * 4
    engine.world.check_nothing_leaked()


def test_the_same_flood_from_the_same_tenant_takes_them():
    engine = Engine(World(pages=80, disks=0, policy="lru"))
    engine.serve("abcd", tenant=LOUD)
    flood(engine)
    assert hit(engine, "abcd", LOUD) == 0


def test_idle_room_is_anyones_and_is_given_back():
    engine = Engine(world := World(pages=80, disks=0))
    engine.serve("abcd", tenant=QUIET)
    flood(engine)
    assert used(world, "ram", LOUD) == 76 * PAGE_BYTES
    for prompt in (ours := prompts(8, 4)):
        engine.serve(prompt, tenant=QUIET)
    assert [hit(engine, prompt, QUIET) for prompt in ours] == [4] * 8


def test_a_tenant_that_has_gone_loses_its_share():
    engine = Engine(world := World(pages=80, disks=0))
    engine.serve("abcd", tenant=QUIET)
    world.tick(3700)
    flood(engine)
    assert used(world, "ram", LOUD) == 80 * PAGE_BYTES


def test_many_users_with_a_salt_each_do_not_fill_the_tier_with_useless_heads():
    engine = Engine(World(pages=80, disks=0, policy="lru"))
    users = [(b"user %03d" % n, prompt) for n, prompt in enumerate(prompts(100, 10))]
    for tenant, prompt in users:
        engine.serve(prompt, tenant=tenant)
        engine.world.tick(1)
    assert [hit(engine, prompt, tenant) for tenant, prompt in users[-7:]] == [10] * 7


def test_a_newcomer_takes_from_those_past_their_share_however_many_tails_the_others_have():
    engine = Engine(World(pages=1400, disks=0, policy="lru"))
    for prompt in (ours := prompts(150, 1)):
        engine.serve(prompt, tenant=QUIET)
    flood(engine, 25, 50, tenants=[b"loud %03d" % n for n in range(5)])
    for prompt in prompts(3, 50, seed=2):
        engine.serve(prompt, tenant=b"newcomer")
    assert all(hit(engine, prompt, QUIET) for prompt in ours)


def test_a_hand_off_may_take_its_tenant_past_its_share():
    world = World(pages=20, disks=0)
    prefiller, decoder = Engine(world, "prefiller"), Engine(world, "decoder")
    prefiller.serve("abcdefgh", tenant=QUIET)
    (prompt,) = prompts(1, 16)
    prefiller.serve(prompt, tenant=LOUD, offers="h")
    assert decoder.serve(prompt, tenant=LOUD, awaits="h").loaded == 16


def test_quotas_hold_for_each_tenant_and_change_at_once():
    quotas = Quotas({"": 16 * FILE, QUIET.hex(): 40 * FILE})
    world = World(pages=64, ram_quotas=Quotas({"": 8 * PAGE_BYTES}), disk_quotas=quotas)
    engine = Engine(world)
    flood(engine, 20, 4, tenants=[QUIET, LOUD])
    assert [used(world, "ram", each) for each in (QUIET, LOUD)] == [8 * PAGE_BYTES] * 2
    assert [used(world, "disk", each) for each in (QUIET, LOUD)] == [40 * FILE, 16 * FILE]
    assert hit(engine, prompts(20, 4, seed=1)[-1], LOUD) == 4
    limits = Limits(disk_bytes=30 * FILE, disk_quotas=Quotas({LOUD.hex(): 4 * FILE}))
    world.cache.set_limits(limits, world.now)
    world.run(0.1)
    assert [used(world, "disk", each) for each in (QUIET, LOUD)] == [26 * FILE, 4 * FILE]
    assert len(world.disks[0]) == 30


def test_a_write_budget_can_be_set_raised_and_lifted():
    engine = Engine(world := World(pages=64))

    def written(budget, prompt):
        world.cache.set_limits(Limits(disk_bytes=200 * FILE, disk_write_budget=budget), world.now)
        before = len(world.writes)
        engine.serve(prompt)
        return len(world.writes) - before

    first, second, third = prompts(3, 10)
    assert written(16 * FILE, first) == 2  # an eighth
    assert written(64 * FILE, second) == 6
    assert written(None, third) == 10


@pytest.mark.fault(25)
def test_an_erasure_takes_one_tenant_from_every_tier_and_zeroes_its_slots():
    engine = Engine(world := World(pages=64, remote=True), groups=(FULL, WINDOW), shards=2)
    for tenant in (b"", QUIET, LOUD):
        engine.serve("abcd", tenant=tenant)
    world.erase(LOUD)
    left = [*world.pool.pages, *world.disks[0].values(), *world.remote.values()]
    assert {content.tenant for content in left if content} == {b"", QUIET}
    assert [hit(engine, "abcd", tenant) for tenant in (b"", QUIET, LOUD)] == [4, 4, 0]
    assert LOUD in engine.erased
    assert engine.serve("abcd", tenant=LOUD) and hit(engine, "abcd", LOUD) == 4


@pytest.mark.fault(25)
@pytest.mark.parametrize("stage", ["not begun", "granted", "written", "read"])
def test_nothing_in_flight_outlives_an_erasure(stage):
    engine = Engine(world := World())
    if stage == "read":
        engine.serve("abcd", tenant=LOUD)
        world.clear("ram")
    world.hangs = lambda op: isinstance(op, Read | Write)
    request = engine.ask("abcd", tenant=LOUD)
    jobs = request.store() if stage in ("granted", "written") else []
    for job in jobs:
        job.paused = stage == "granted"
    world.run()
    world.begin_erasure(LOUD)
    world.run()
    world.hangs = lambda op: False
    world.erase(LOUD)
    for job in jobs or request.store():
        job.paused = False
    world.run(0.1)
    assert not any(world.pool.pages) and not world.disks[0]


def test_a_store_that_was_ordered_before_a_restart_is_refused():
    engine = Engine(world := World())
    world.tick(1)
    world.restart()  # which forgets all erasures
    engine.connect()
    request = engine.ask("ab", tenant=LOUD)
    jobs = [request._transfer(protocol.Store, 0, 2, ordered=world.now - ago)[0] for ago in (0.5, 0)]
    world.run()
    assert [job.whole for job in jobs] == [False, True]


def test_a_file_of_the_last_release_gets_its_tenant_when_it_is_read():
    engine = Engine(world := World())
    engine.serve("abcd", tenant=LOUD)
    world.disks[0] = {name._replace(tenant=b""): each for name, each in world.disks[0].items()}
    world.restart()
    engine.connect()
    world.run()
    assert engine.serve("abcd", tenant=LOUD).loaded == 4
    assert [name.tenant for name in world.disks[0]] == [LOUD] * 4
    assert not world.check_nothing_leaked()


@pytest.mark.fault(26)
@pytest.mark.parametrize("restart", [False, True])
def test_no_use_or_move_keeps_a_chunk_past_the_age_limit(restart):
    engine = on_disk(Engine(world := World(max_age=160.0)), "abcd")
    world.run(100, tick=5)
    if restart:
        world.restart()
        engine.connect()
        world.run()
    assert engine.serve("abcdef").loaded == 4
    world.run(45, tick=5)
    assert hit(engine, "abcdef", b"") == 6
    world.run(15, tick=5)
    request = engine.serve("abcdef")
    assert request.loaded == 0
    assert set(world.cache.stats.traces[-1].missed) == {"past the age limit"}
    world.run(160, tick=5)
    assert not any(world.pool.pages) and not world.disks[0]


@pytest.mark.fault(26)
def test_a_write_back_does_not_renew_an_age():
    engine = Engine(world := World(pages=8, disks=0, max_age=160.0))
    engine.serve("abcd")
    world.run(100, tick=5)
    request = engine.serve("abcd")
    engine.tell(protocol.OnDevice(request.ticket, request.prefix_hashes))
    engine.serve("stuvwxyz")
    engine.retain("abcd")  # so that RAM takes it back
    request._transfer(protocol.Store, 0, 4, is_write_back=True)
    world.run()
    assert hit(engine, "abcd", b"") == 4
    world.run(60, tick=5)
    assert hit(engine, "abcd", b"") == 0


def test_the_series_of_tenants_are_bounded_and_a_large_one_gets_its_own():
    engine = Engine(world := World(pages=400, disks=0))
    for number in range(MOST_NAMED + 20):
        engine.serve("a", tenant=b"user %03d" % number)
    for prompt in prompts(2, 8):
        engine.serve(prompt, tenant=LOUD)
    totals = world.cache.stats.tenants
    assert len(totals.named) == MOST_NAMED and totals.other.requests == 21
    assert LOUD in [tenant.id for tenant in totals.named]
