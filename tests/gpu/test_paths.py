import os

import numpy as np
import pytest
import torch

from kvtier.engine.copiers.base import CopyError, UnsupportedError
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.copiers.devices import device_for
from kvtier.engine.copiers.gpu import Gpu
from kvtier.engine.copiers.trials import PAGE_SIZES
from kvtier.tools.bench.gpu.rig import engine_for, random_kv
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import hashes_of

pytestmark = pytest.mark.gpu
BLOCKS, CHUNKS = 640, 40
SIZES = PAGE_SIZES | {"odd": (1001, 3)}
ON_A_GPU = torch.cuda.is_available()
PATHS = device_for(torch.device("cuda", 0) if ON_A_GPU else torch.device("cpu")).paths


@pytest.fixture(scope="module")
def server():
    with scratch_server(256 << 20) as server:
        yield server


@pytest.fixture(params=PATHS)
def path(request, place):
    try:
        device_for(place).open(request.param)
    except UnsupportedError as error:
        pytest.skip(f"{request.param}: {error}")
    return request.param


def behind_slow_work(place, write):
    """On a GPU it is still queued when a copy starts, so one that ignored its fence is caught."""
    matrix = torch.ones((4096, 4096) if ON_A_GPU else (8, 8), device=place)
    for _ in range(30):
        matrix @ matrix
    write()


def check_round_trip(place, server, sizes, path):
    layers = sizes * (2 if sum(sizes) > 32768 else 8)  # more bytes or pages than a batch takes
    kv, expected = random_kv(place, layers, BLOCKS), random_kv(place, layers, BLOCKS)
    prefix_hashes, blocks = (
        hashes_of(os.urandom(8).hex(), CHUNKS),
        np.random.permutation(BLOCKS).tolist(),
    )
    with engine_for(server.socket, kv, path) as engine:
        engine.look_up(prefix_hashes)
        behind_slow_work(place, lambda: [*map(torch.Tensor.copy_, kv, expected)])
        assert engine.store(prefix_hashes) == CHUNKS
        behind_slow_work(place, lambda: [*map(torch.Tensor.zero_, kv)])
        assert engine.load(prefix_hashes, blocks) == CHUNKS
    assert all(torch.equal(new[blocks], old) for new, old in zip(kv, expected, strict=True))


@pytest.mark.parametrize("pages", SIZES)
def test_a_round_trip_is_exact_behind_the_models_work(place, server, path, pages):
    check_round_trip(place, server, SIZES[pages], path)


def test_a_pool_that_cannot_be_locked_is_exact_too(place, server, monkeypatch):
    def refuse(*_):
        raise CopyError("refused for this test")

    monkeypatch.setattr(Gpu if ON_A_GPU else Cpu, "lock", refuse)
    check_round_trip(place, server, SIZES["mixed"], "auto")


def test_the_self_test_leaves_the_kv_as_it_was(place, server):
    kv = random_kv(place, SIZES["mixed"] * 4, BLOCKS)
    before = [layer.clone() for layer in kv]
    with engine_for(server.socket, kv):
        assert all(map(torch.equal, kv, before))


@pytest.mark.skipif(not ON_A_GPU or bool(torch.version.hip), reason="needs a CUDA device")
def test_the_kv_is_in_virtual_memory_mappings_if_that_was_asked_for(place):
    kv = random_kv(place, SIZES["64 KiB"], BLOCKS)
    mapped = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
    asked = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    assert kv and mapped == {asked}
