"""The CUDA path: its ordering on the late-copy double, and its bytes on a real device."""

import numpy as np
import pytest
import torch

from kvtier.bench.stand_in import aligned_bytes, links_of
from kvtier.device.layout import Pages
from kvtier.vllm.devices import device_for
from tests.support.late_cuda import LateCuda
from tests.support.servers import until

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
LINKS = links_of("prompt", 4)


@pytest.fixture
def late(lab):
    def start(**attributes):
        cuda, kv = LateCuda(), aligned_bytes(64, 4096)
        vars(cuda).update(attributes)
        engine = lab.engine(
            blocks=64, device=cuda.device(), pages=[Pages(kv.ctypes.data, 4096, 4096)]
        )
        return cuda, kv, engine

    return lab.server(), start


def test_a_store_follows_the_work_that_writes_its_blocks(late):
    cuda, kv, engine = late[1]()
    engine.look_up(LINKS)
    cuda.compute(lambda: kv.fill(7))
    assert engine.store(LINKS) == 4
    kv.fill(0)
    assert engine.load(LINKS) == 4
    assert (kv[:8] == 7).all()


def test_a_load_follows_the_zeroing_of_its_blocks(late):
    cuda, kv, engine = late[1]()
    engine.look_up(LINKS)
    kv.fill(7)
    engine.store(LINKS)
    cuda.compute(lambda: kv.fill(0))
    engine.load(LINKS)
    cuda.synchronize()
    assert (kv[:8] == 7).all() and not kv[8:].any()


@pytest.mark.parametrize(("refuses", "call"), [(False, "kernel"), (True, "dma")])
def test_each_direction_has_a_stream_and_the_kernel_reads_only_locked_memory(late, refuses, call):
    cuda, _, engine = late[1](refuses_to_register=refuses)
    engine.look_up(LINKS)
    assert engine.store(LINKS) == engine.load(LINKS) == 4
    (store, first), (load, second) = cuda.calls
    assert (store, load) == ("dma", call)
    assert len({first, second, cuda.default_stream}) == 3


def test_a_pool_that_appears_during_start_up_is_locked_only_once_steps_run(late):
    server, start = late
    cuda, _, engine = start()
    assert cuda.registered
    server.kill()
    until(lambda: not cuda.registered)
    server.start().wait()
    until(lambda: len(engine.shard._pools._mapped) == 1)
    assert not cuda.registered  # graphs may be being captured
    engine.shard.start([])
    until(lambda: cuda.registered)


def test_a_copy_that_fails_is_a_failed_load(late):
    cuda, _, engine = late[1]()
    engine.look_up(LINKS)
    engine.store(LINKS)
    cuda._queue_copies = None
    assert engine.load(LINKS) == 0
    until(lambda: not late[0].status()["pins"])


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("page_bytes", [8192, 65536])  # the Triton kernel, and DMA
def test_a_real_device_round_trip_is_exact_under_compute(lab, page_bytes):
    lab.server(ram="1GB")
    kv = torch.zeros(8, 256, page_bytes, dtype=torch.uint8, device="cuda")
    pages = [Pages(layer.data_ptr(), page_bytes, page_bytes) for layer in kv]
    engine = lab.engine(
        blocks=256, block_tokens=16, device=device_for(kv.device, pages), pages=pages
    )
    links, expected = links_of("gpu", 16), torch.randint_like(kv, 256)
    matrix, blocks = (
        torch.rand(8192, 8192, device="cuda"),
        np.random.default_rng(0).permutation(256),
    )

    def behind_slow_work(write):
        for _ in range(10):
            matrix @ matrix
        write()

    engine.look_up(links)
    behind_slow_work(lambda: kv.copy_(expected))
    assert engine.store(links) == 16
    behind_slow_work(kv.zero_)
    assert engine.load(links, blocks.tolist()) == 16
    assert torch.equal(kv[:, torch.from_numpy(blocks)], expected)
