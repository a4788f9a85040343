import numpy as np
import pytest

from kvtier.engine.layout import Layout, Pages
from kvtier.tools.harness.stand_in import aligned_bytes
from tests.support.late_gpu import LateGpu


class Kv:
    """Random KV on a double of a GPU, with one layer for each page size that is given."""

    def __init__(self, vendor="cuda", sizes=(4096,), blocks=64, kernels=True):
        self.gpu, self.blocks = LateGpu(vendor, kernels), blocks
        self.layers = [aligned_bytes(blocks, size) for size in sizes]
        self.pages = [Pages(each.ctypes.data, each.shape[1], each.shape[1]) for each in self.layers]
        self.layout = Layout([self.pages], blocks)
        for layer in self.layers:
            self.gpu.adopt(layer.ctypes.data, layer.size)
        self.scramble()
        self.device = self.gpu.device()

    def scramble(self):
        for layer in self.layers:
            layer[:] = np.random.default_rng().integers(1, 256, layer.shape, np.uint8)

    def fill(self, value):
        for layer in self.layers:
            layer.fill(value)

    def read(self):
        """By block."""
        return np.concatenate(self.layers, axis=1)

    def engine(self, lab, **options):
        engine = lab.engine(blocks=self.blocks, device=self.device, pages=self.pages, **options)
        self.gpu.batches.clear()  # the self-test's
        return engine


@pytest.fixture
def make_kv():
    made = []

    def make(*arguments, **options):
        made.append(Kv(*arguments, **options))
        return made[-1]

    yield make
    for kv in made:
        kv.gpu.released.set()
