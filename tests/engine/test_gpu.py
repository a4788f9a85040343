"""The driver's calls and their order, on the late double and with a real server."""

import ctypes
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import triton

from kvtier.engine.copiers import gpu
from kvtier.engine.copiers.base import MAX_BATCH_PAGES, NO_FENCE, CopyError
from kvtier.engine.transfer import Load, Store
from kvtier.engine.worker import pool
from kvtier.protocol import Welcome
from kvtier.tools.harness.stand_in import hashes_of
from tests.support import late_gpu
from tests.support.servers import kvtier, until

PATHS = [
    ("cuda", "batch"),
    ("cuda", "kernel"),
    ("cuda", "plain"),
    ("hip", "plain"),
]
every_path = pytest.mark.parametrize(("vendor", "path"), PATHS)
HASHES = hashes_of("prompt", 4)  # of two blocks each


@pytest.fixture
def server(lab):
    return lab.server(ram="16MiB")


def round_trip_is_exact(kv, engine):
    """The model's work is still queued when each transfer starts."""
    prefix_hashes, blocks = hashes_of(str(np.random.random()), 4), [9, 3, 60, 7, 21, 20, 2, 44]
    written = []
    engine.look_up(prefix_hashes)
    kv.gpu.compute(lambda: (kv.scramble(), written.append(kv.read())))
    stored = engine.store(prefix_hashes)
    kv.gpu.compute(lambda: kv.fill(0))
    loaded = engine.load(prefix_hashes, blocks)
    kv.gpu.synchronize()
    expected = np.zeros_like(written[0])
    expected[blocks] = written[0][:8]
    return stored == loaded == 4 and np.array_equal(kv.read(), expected)


def engines_of(server, engine):
    engine.client.poll()  # which reconnects its scheduler
    return server.status()["engines"]


def finish(engine, transfer):
    engine.shard.start([transfer])
    finished = []
    until(lambda: finished.extend(engine.shard.take_finished()) or finished)
    return finished[0]


@every_path
def test_copies_follow_the_models_work_in_batches_of_one_size(lab, server, make_kv, vendor, path):
    kv = make_kv(vendor, sizes=(4096, 520, 4096, 77))
    assert round_trip_is_exact(kv, kv.engine(lab, copy_path=path))
    batches = kv.gpu.batches
    assert {batch.path for batch in batches} == {path}
    assert all(len({size for *_, size in batch.pages}) == 1 for batch in batches)
    assert len({batch.stream for batch in batches}) == 2


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_the_model_may_run_on_the_default_stream(lab, server, make_kv, vendor):
    kv = make_kv(vendor)
    engine = kv.engine(lab)
    kv.gpu.model_stream = 0
    assert round_trip_is_exact(kv, engine)


def remove_the_fence(patch):
    patch.setattr(gpu.Gpu, "fence", lambda self: NO_FENCE)


def fence_the_default_stream(patch):
    record = gpu._Event.record
    patch.setattr(gpu._Event, "record", lambda self, stream: record(self, 0))


def report_before_the_copy_ends(patch):
    record = gpu._Event.record
    model = threading.current_thread()
    patch.setattr(
        gpu._Event, "record", lambda *args: threading.current_thread() is model and record(*args)
    )


def swap_sources_and_targets(patch):
    for kind in (gpu._Batched, gpu._Kernel, gpu._Plain):

        def swapped(self, table, sources, targets, sizes, queue=kind._queue):
            sources[:], targets[:] = targets.copy(), sources.copy()
            queue(self, table, sources, targets, sizes)

        patch.setattr(kind, "_queue", swapped)


@every_path
@pytest.mark.parametrize(
    "mistake",
    [
        remove_the_fence,
        fence_the_default_stream,
        report_before_the_copy_ends,
        swap_sources_and_targets,
    ],
)
def test_the_double_shows_a_mistake(lab, server, make_kv, monkeypatch, vendor, path, mistake):
    kv = make_kv(vendor)
    engine = kv.engine(lab, copy_path=path)
    mistake(monkeypatch)
    monkeypatch.setattr(late_gpu, "misuse", [])
    assert not round_trip_is_exact(kv, engine)


@pytest.mark.parametrize("path", ["batch", "kernel"])
def test_batches_are_capped(lab, server, make_kv, path):
    kv = make_kv(sizes=[8] * 100, blocks=128)
    engine, prefix_hashes = kv.engine(lab, copy_path=path), hashes_of("many", 64)
    engine.look_up(prefix_hashes)
    assert engine.store(prefix_hashes) == 64
    counts = [len(batch.pages) for batch in kv.gpu.batches]
    assert sum(counts) == 12_800 and max(counts) <= MAX_BATCH_PAGES


def test_a_second_batch_is_queued_while_the_first_runs(lab, server, make_kv):
    kv = make_kv(sizes=(4096, 512, 64))
    engine = kv.engine(lab, copy_path="batch")
    kv.gpu.fault = lambda batch: "hang"
    engine.shard.start([Store(1, 0, engine.copies(HASHES, None))])
    until(lambda: len(kv.gpu.batches) == 2 and kv.gpu.hanging.is_set())
    assert len({batch.stream for batch in kv.gpu.batches}) == 1  # so they end in turn
    kv.gpu.released.set()
    until(lambda: server.status()["tiers"]["ram"]["chunks"] == 4)


def test_nothing_is_queued_before_the_fence_has_passed(lab, server, make_kv):
    kv, seen = make_kv(), []
    engine = kv.engine(lab, copy_path="batch")
    kv.gpu.compute(lambda: seen.append(len(kv.gpu.batches)))
    assert engine.store(HASHES) == 4 and seen == [0]


def test_nothing_is_compiled_after_the_start_or_where_vllms_monitor_looks(lab, server, make_kv):
    kv = make_kv(sizes=(4096, 77))
    with mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook") as monitor:
        engine = kv.engine(lab, copy_path="kernel")
        with mock.patch.object(triton, "compile", side_effect=AssertionError):
            assert round_trip_is_exact(kv, engine)
    assert not monitor.called


@pytest.mark.parametrize(("release", "opens"), [(12060, False), (12080, True), (13020, True)])
def test_the_batched_copy_follows_the_drivers_release(make_kv, release, opens):
    kv = make_kv()
    version = ctypes.c_int.in_dll(late_gpu.libraries.load("cuda"), "driver_version")
    installed, version.value = version.value, release
    try:
        kv.device.open("plain")
        if opens:
            kv.device.open("batch")
        else:
            with pytest.raises(CopyError, match=r"needs a driver for CUDA 12\.8"):
                kv.device.open("batch")
    finally:
        version.value = installed


def test_plain_copies_work_without_numba(lab, server, make_kv, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(gpu, "_compiled_queue_each", gpu._compiled_queue_each.__wrapped__)
    kv = make_kv()
    assert round_trip_is_exact(kv, kv.engine(lab, copy_path="plain"))


@every_path
def test_a_copy_that_fails_is_a_failed_load_with_nothing_left_running(
    lab, server, make_kv, vendor, path
):
    kv = make_kv(vendor)
    engine = kv.engine(lab, copy_path=path)
    engine.store(HASHES)
    kv.gpu.fault = lambda batch: "error"
    assert engine.load(HASHES) == 0
    assert path == "kernel" or not kv.gpu.queued(kv.gpu.batches[-1].stream)
    assert vendor == "cuda" or not kv.gpu.last_error  # torch would raise it
    kv.gpu.fault = lambda batch: None
    until(lambda: not server.status()["pins"] and round_trip_is_exact(kv, engine))


@pytest.mark.fault(17)
@pytest.mark.parametrize("kind", [Load, Store])
@pytest.mark.parametrize("hang", ["hang", "hang in the call"])
def test_a_hung_copy_fails_its_job_and_keeps_its_slots_until_it_ends(
    lab, server, make_kv, caplog, kind, hang
):
    kv = make_kv()
    engine = kv.engine(lab, copy_path="batch", deadline=1)
    engine.store(HASHES)
    # Or the load is granted in parts, and the later ones are cancelled before they can hang.
    until(lambda: not server.status()["pins"])
    kv.gpu.fault = lambda batch: hang
    prefix_hashes = HASHES if kind is Load else hashes_of("other", 4)
    job = finish(engine, kind(100, 0, engine.copies(prefix_hashes, None)))
    assert (job.copied, job.stuck) == (0, list(range(8)))
    assert engine.shard.load_hung == (kind is Load) and "a copy has hung" in caplog.text

    until(lambda: not server.status()["engines"][0]["ready"])
    shown = " ".join(kvtier("status", "--socket", lab.socket).stdout.split())
    assert "serves without the cache. In shard 0: a copy has hung" in shown
    assert engine.look_up(HASHES).hit == engine.load(HASHES) == engine.store(hashes_of("b", 1)) == 0
    assert server.status()["pins"] == 4
    neighbour = make_kv().engine(lab)
    assert (
        neighbour.store(prefix_hashes) == neighbour.load(prefix_hashes) == 4
    )  # the chunks are not held up
    neighbour.close()
    chunks = server.status()["tiers"]["ram"]["chunks"]

    kv.gpu.released.set()
    until(lambda: server.status()["engines"][0]["ready"] and not server.status()["pins"])
    assert server.status()["tiers"]["ram"]["chunks"] == chunks  # a late store does not count
    until(lambda: round_trip_is_exact(kv, engine))


def test_an_engine_stops_though_a_copy_hangs(lab, server, make_kv):
    kv = make_kv()
    engine = kv.engine(lab, copy_path="batch", deadline=1)
    kv.gpu.fault = lambda batch: "hang"
    engine.shard.start([Store(1, 0, engine.copies(HASHES, None))])
    assert kv.gpu.hanging.wait(30)
    engine.close()
    assert server.status()["pins"] == 4 and kv.gpu.registered
    kv.gpu.released.set()
    until(lambda: not server.status()["pins"] and not kv.gpu.registered)


def test_a_dead_servers_pool_stays_mapped_until_its_copies_end(lab, server, make_kv, caplog):
    kv = make_kv()
    engine = kv.engine(lab, copy_path="kernel", deadline=1)
    kv.gpu.fault = lambda batch: "hang"
    engine.shard.start([Store(1, 0, engine.copies(HASHES, None))])
    assert kv.gpu.hanging.wait(30)
    first_pool = set(kv.gpu.registered)
    server.kill()
    until(engine.shard.take_finished)
    server.start().wait()
    until(lambda: any("hung" in each["trouble"] for each in engines_of(server, engine)))
    assert first_pool <= kv.gpu.registered.keys()
    kv.gpu.released.set()
    until(lambda: not first_pool & kv.gpu.registered.keys())


def test_no_pool_is_locked_or_unlocked_while_graphs_may_be_captured(lab, server, make_kv):
    kv = make_kv()
    engine = kv.engine(lab)
    first_pool, pools = set(kv.gpu.registered), engine.shard._pools
    server.kill()
    until(lambda: not pools._mapped)
    server.start().wait()
    until(lambda: pools._mapped)
    assert set(kv.gpu.registered) == first_pool and len(first_pool) == 1
    engine.shard.start([])
    until(lambda: len(kv.gpu.registered) == 1 and set(kv.gpu.registered) != first_pool)


@pytest.mark.parametrize("path", ["batch", "kernel"])
def test_a_segment_that_cannot_be_locked_slows_only_itself(lab, make_kv, monkeypatch, caplog, path):
    def in_halves(self, fd, welcome, device, init=pool.MappedPool.__init__):
        init(self, fd, Welcome(welcome.generation, 1 << 16, 1 << 15, 256), device)
        kv.gpu.refuses_to_register = lambda address: address == self.address

    lab.server(ram="64KiB")
    kv = make_kv()
    monkeypatch.setattr(pool.MappedPool, "__init__", in_halves)
    engine, prefix_hashes = kv.engine(lab, copy_path=path), hashes_of("whole pool", 8)
    assert "1 of the pool's 2 segments are not page-locked" in caplog.text
    expected = kv.read()[:16]
    assert engine.store(prefix_hashes) == 8
    kv.fill(0)
    assert engine.load(prefix_hashes) == 8 and np.array_equal(kv.read()[:16], expected)
    pages = [batch.path for batch in kv.gpu.batches for _ in batch.pages]
    assert pages.count(path) == pages.count("plain") == 16


@pytest.mark.parametrize(("cost", "locked"), [(0, 4), (50 << 20, 2)])
def test_locking_leaves_the_model_some_memory(make_kv, cost, locked):
    kv = make_kv()
    kv.gpu.free_bytes, kv.gpu.bytes_to_register = (200 if cost else 10) << 20, cost
    mapped = pool.MappedPool(-1, Welcome(b"", 1 << 16, 1 << 14, 256), kv.device)
    mapped.lock(throttled=False)
    assert len(kv.gpu.registered) == locked


def test_a_serving_engine_gets_the_driver_between_segments(make_kv, monkeypatch):
    kv, pauses = make_kv(), []
    monkeypatch.setattr(pool, "_in_background", lambda work: work(True))
    monkeypatch.setattr(pool, "time", mock.Mock(monotonic=float))
    pool.time.sleep = lambda _: pauses.append(len(kv.gpu.registered))
    pools = pool.Pools(kv.device)
    pools.begin_serving()
    pools.release(pools.acquire(-1, Welcome(b"", 3 << 14, 1 << 14, 256)))
    assert pauses == [1, 2, 3, 2, 1, 0]
