"""What the cache asks of a remote store, beside lookups, reads and writes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.tiers import remote as remote_tier
from kvtier.core.tiers import renewals
from kvtier.core.tiers.ops import Outcome, Probe, Read, Renew, Write
from tests.support.engines import Engine
from tests.support.world import World

A, B = "a" * 8, "b" * 8


def sharing(**config):
    world = World(**{"pages": 64, "disks": 0, "remote": True} | config)
    return world, Engine(world)


def only(kind, outcome):
    return lambda op: outcome if isinstance(op, kind) else Outcome.OK


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=7), min_size=1, max_size=6), st.integers(1, 9))
def test_a_head_is_renewed_after_each_of_its_tails(prompts, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(renewals, "MOST_POSITIONS", batch)
        world, engine = sharing()
        for prompt in prompts:
            engine.serve(prompt, 0.4)
        world.run(30, tick=0.25)
    latest = {key: number for number, key in enumerate(world.renewed)}
    for prompt in prompts:
        order = [latest[key] for key in engine.keys(prompt)]
        assert order == sorted(order, reverse=True)


def test_a_burst_of_uses_is_one_renewal():
    world, engine = sharing()
    for _ in range(20):
        engine.serve(A)
    world.run(60, tick=0.5)
    assert world.renewed == engine.keys(A)[::-1]


def test_renewals_keep_to_their_rate():
    world, engine = sharing(pages=2048)
    engine.serve("a" * 2000)
    world.run(2)
    assert 0 < len(world.renewed) <= 1250
    world.run(2)
    assert len(world.renewed) == 2000


def test_a_use_refills_the_store_but_a_write_does_not():
    world, engine = sharing()
    engine.serve(A)
    world.remote.clear()
    world.run(5)
    assert not world.remote
    engine.serve(A)
    assert set(world.remote) == set(engine.keys(A))


def test_a_store_that_is_too_small_is_not_refilled_at_every_use():
    world = World(pages=64, disks=0, remote=True)
    engine, writes = Engine(world, shards=2), []
    for seconds in (5, 5, 5, 5, 600, 5):
        engine.serve(A)
        world.run(seconds, tick=1)
        writes.append(len(world.writes))
        world.remote.clear()
    assert writes == [16, 32, 32, 32, 32, 48]


@pytest.mark.parametrize("removal", ["clear", "erasure"])
def test_a_renewal_brings_back_nothing_that_was_removed(removal):
    world, engine = sharing()
    world.hangs = lambda op: isinstance(op, Renew)
    for prompt in (A, A, B, B):
        engine.serve(prompt, tenant=b"a tenant")
        world.run(0.6)
    assert world.ops
    if removal == "clear":
        world.clear("remote")
        world.remote.clear()
    else:
        world.erase(b"a tenant")
    world.hangs = lambda op: False
    world.run(5)
    assert not world.remote


def test_refused_writes_leave_reads_alone_and_are_not_kept_waiting():
    world, engine = sharing()
    engine.serve(A)
    world.clear("ram")
    world.outcome = only(Write, Outcome.REFUSED)
    engine.serve("b" * 50)
    world.run(5)
    remote = world.cache.storage.remote
    assert remote.up and remote.errors["refused"] and not remote.pending_writes
    assert engine.serve(A).loaded == 8


def test_a_stall_does_not_make_the_store_look_slow_afterwards():
    world, engine = sharing()
    for prompt in (A, B, "c" * 8):
        engine.serve(prompt)
    world.clear("ram")
    world.hangs = lambda op: isinstance(op, Read)
    engine.ask(A).close()
    world.run(6)
    world.hangs = lambda op: False
    world.run(2)
    engine.serve(B)
    world.hangs = lambda op: isinstance(op, Read)
    result = engine.ask("c" * 8).result
    assert result.hit == 8 and result.wait < 0.1


@pytest.mark.parametrize(
    ("wanted", "pages", "reads"), [(0, 1, 8), (32, 1, 32), (32, 2, 20), (32, 8, 8)]
)
def test_a_store_that_batches_gets_more_reads_if_they_are_small(monkeypatch, wanted, pages, reads):
    monkeypatch.setattr(remote_tier, "_SMALL_READS_BYTES", 40 * 4096)
    world = World(pages=1024, disks=0, remote=True, remote_small_reads=wanted)
    engine = Engine(world, pages=pages)
    engine.serve("a" * 50)
    world.clear("ram")
    world.hangs = lambda op: isinstance(op, Read)
    engine.ask("a" * 50)
    assert len(world.ops) == reads


@pytest.mark.parametrize("kind", [Probe, Read])
def test_a_store_that_refuses_everything_is_down(kind):
    world, engine = sharing()
    prompts = "abcdefghij"
    for prompt in prompts:
        engine.serve(prompt * 2)
    world.clear("ram")
    world.outcome = only(kind, Outcome.REFUSED)
    remote, ups = world.cache.storage.remote, []
    for prompt in prompts:
        engine.ask(prompt * 2).close()
        ups.append(remote.up)
    assert ups[0] and not all(ups)


def starting(timeout):
    """A store whose client has yet to start, and a request that asks it meanwhile."""
    world, engine = sharing(timeout=timeout)
    world.hangs = lambda op: True
    remote = world.cache.storage.remote
    remote.connect(world.now)
    request = engine.ask(A)
    world.run(1.1)
    assert request.result.hit == engine.ask(B).result.hit == 0, "a request waits for the start"
    return world, remote


@pytest.mark.parametrize("timeout", [0.5, 5])
def test_a_client_that_is_slow_to_start_has_not_timed_out(timeout):
    world, remote = starting(timeout)
    world.run(6)
    world.complete(world.ops[0])
    world.run(0.2)  # the lookup has waited behind the check
    world.hangs = lambda op: False
    world.run(1)
    assert remote.up and not any(remote.errors.values())


def test_a_client_that_never_starts_times_out():
    world, remote = starting(5)
    world.run(10)
    assert not remote.up and remote.errors["timeout"] == 2
