"""The self-test, with faults planted in the double's paths."""

import logging
from concurrent.futures import wait

import numpy as np
import pytest

from kvtier.engine.copiers.base import CopyError
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.copiers.selftest import self_test
from kvtier.engine.copiers.trials import Speeds, Trials
from kvtier.engine.layout import Layout, Pages
from kvtier.tools.harness.stand_in import aligned_bytes, hashes_of
from tests.support.servers import until

PATHS = ("batch", "kernel", "plain")
FAULTS = {"wrong": "wrong bytes", "beyond": "wrong bytes", "error": "failed with", "hang": "hung"}
DEADLINE = 30


def names(routes):
    return {path.name for paths in routes.values() for path in paths}


def touches(kv, batch):
    layer = kv.layers[0]
    return any(
        0 <= end - layer.ctypes.data < layer.size for page in batch.pages for end in page[:2]
    )


@pytest.fixture
def hangs_are_noticed_at_once(monkeypatch):
    """The deadline passes when the double hangs, so that no healthy path races a clock."""

    def plant(kv):
        def wait_unless_hung(futures, timeout):
            while (outcome := wait(futures, 0.02)).not_done and kv.gpu.hangs == seen[0]:
                pass
            seen[0] = kv.gpu.hangs
            return outcome

        seen = [0]
        monkeypatch.setattr("kvtier.engine.copiers.trials.wait", wait_unless_hung)

    return plant


def test_it_leaves_no_trace_and_nothing_behind(make_kv):
    kv = make_kv(sizes=(4096, 520, 4096))
    kv.gpu.compute(kv.scramble)  # as an engine's zeroing may still be queued
    kv.gpu.compute(lambda: before.append(kv.read()))
    before = []
    choice = self_test(kv.device, kv.layout, "auto", DEADLINE)
    assert names(choice.loads) == names(choice.stores) == set(PATHS)
    assert np.array_equal(kv.read(), before[0]) and not kv.gpu.registered
    on_kv = {(batch.path, batch.to_device) for batch in kv.gpu.batches if touches(kv, batch)}
    assert len(on_kv) == 6


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("to_device", [True, False])
@pytest.mark.parametrize("only_on_the_kv", [False, True])
def test_a_faulty_path_is_passed_over(
    make_kv, hangs_are_noticed_at_once, caplog, path, fault, to_device, only_on_the_kv
):
    def plant(batch):
        here = touches(kv, batch) or not only_on_the_kv
        return fault if here and (batch.path, batch.to_device) == (path, to_device) else None

    kv = make_kv(blocks=8)
    kv.gpu.fault, before = plant, kv.read()
    hangs_are_noticed_at_once(kv)
    choice = self_test(kv.device, kv.layout, "auto", DEADLINE)
    assert names(choice.loads) == names(choice.stores) == set(PATHS) - {path}
    assert f"the {path} copy path is passed over" in caplog.text and FAULTS[fault] in caplog.text
    assert np.array_equal(kv.read(), before)

    kv.layers[0][1:] = before[1:] = 7  # the engine goes to work, and a hung copy wakes up
    kv.gpu.released.set()
    until(
        lambda: not any(kv.gpu.queued(batch.stream) for batch in kv.gpu.batches) or fault == "error"
    )
    if fault == "hang" and path == "batch" and to_device and only_on_the_kv:
        # That driver had read its source at once. Nothing reads the null block but as padding.
        assert np.isfinite(kv.layers[0][0].view(np.float16)).all()
        before[0] = kv.layers[0][0]
    assert np.array_equal(kv.read(), before)


def test_a_call_that_never_returns_is_given_up_at_the_deadline(make_kv):
    kv = make_kv()
    kv.gpu.fault = lambda batch: "hang in the call"
    with pytest.raises(CopyError, match=r"batch: a load hung for 0\.2 s"):
        self_test(kv.device, kv.layout, "batch", 0.2)


def test_the_fastest_is_taken_for_each_size_and_direction(lab, make_kv, monkeypatch, caplog):
    speeds = {
        512: {"batch": Speeds(5e9, 20e9), "kernel": Speeds(40e9, 9e9), "plain": Speeds(1e9, 1e9)},
        4096: {"batch": Speeds(50e9, 3e9), "kernel": Speeds(52e9, 9e9), "plain": Speeds(9e9, 30e9)},
    }
    monkeypatch.setattr(
        Trials, "on_scratch", lambda _, path, sizes, __: speeds[sizes[0]][path.name]
    )
    caplog.set_level(logging.INFO, "kvtier")
    lab.server()
    kv = make_kv(sizes=(512, 4096))
    engine, prefix_hashes = kv.engine(lab), hashes_of("prompt", 2)
    assert engine.store(prefix_hashes) == engine.load(prefix_hashes) == 2
    used = {(batch.pages[0][2], batch.to_device): batch.path for batch in kv.gpu.batches}
    assert used == {
        (512, True): "kernel",
        (512, False): "batch",
        (4096, True): "batch",  # the kernel must be clearly faster
        (4096, False): "plain",
    }
    (line,) = [message for message in caplog.messages if "copies are exact" in message]
    assert "512-byte pages load by kernel at 40 GB/s and store by batch at 20 GB/s" in line


def test_a_forced_path_that_is_wrong_is_not_replaced_in_silence(make_kv):
    kv = make_kv()
    kv.gpu.fault = lambda batch: "wrong" if batch.path == "kernel" else None
    with pytest.raises(CopyError, match="kernel: a load gave wrong bytes"):
        self_test(kv.device, kv.layout, "kernel", DEADLINE)


@pytest.mark.parametrize("obstacle", ["other addresses", "cannot be page-locked"])
def test_only_plain_copies_run_where_others_could_fault(make_kv, caplog, obstacle):
    kv = make_kv()
    kv.gpu.uses_host_pointers = obstacle != "other addresses"
    kv.gpu.refuses_to_register = lambda address: obstacle != "other addresses"
    assert names(self_test(kv.device, kv.layout, "auto", DEADLINE).loads) == {"plain"}
    assert {batch.path for batch in kv.gpu.batches} == {"plain"} and obstacle in caplog.text


def test_plain_copies_are_tried_on_pageable_memory_too(make_kv):
    def plant(batch):
        host = batch.pages[0][batch.to_device]
        locked = any(0 <= host - start < size for start, size in kv.gpu.registered.items())
        return None if locked else "wrong"

    kv = make_kv()
    kv.gpu.fault = plant
    assert names(self_test(kv.device, kv.layout, "auto", DEADLINE).loads) == {"batch", "kernel"}


def test_layers_that_are_neighbouring_allocations_pass(make_kv):
    kv, layers = make_kv(), aligned_bytes(4, 16, 4096)
    for layer in layers:
        kv.gpu.adopt(layer.ctypes.data, layer.size)
    layout = Layout([[Pages(layer.ctypes.data, 4096, 4096) for layer in layers]], 16)
    assert names(self_test(kv.device, layout, "auto", DEADLINE).loads) == set(PATHS)


def test_a_path_that_the_device_lacks_is_named(make_kv):
    kv = make_kv("hip")
    with pytest.raises(CopyError, match="no kernel path: set copy_path to auto or plain"):
        self_test(kv.device, kv.layout, "kernel", DEADLINE)


@pytest.mark.parametrize(
    ("blocks", "layers", "size"), [(1, 1, 1), (2, 300, 5000), (3, 2, 40 << 20), (5000, 1, 7)]
)
def test_any_shape_of_kv_passes_on_the_cpu(blocks, layers, size):
    kv = aligned_bytes(blocks, layers, size + 1)  # one layer's margin lies in the next
    pages = [Pages(kv[0, n].ctypes.data, kv.strides[0], size) for n in range(layers)]
    choice = self_test(Cpu(), Layout([pages, []], blocks), "auto", DEADLINE)
    assert [path.name for path in choice.loads[size]] == ["batch", "plain"]
    assert (kv == 1).all()
