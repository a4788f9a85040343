"""The kernel itself, under Triton's interpreter and through its compiler."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpretedFunction

from kvtier.engine.copiers import kernel
from kvtier.engine.copiers.base import CopyError
from kvtier.engine.layout import Layout, Pages
from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol import SKIP
from kvtier.tools.harness.stand_in import aligned_bytes

BLOCKS = 12


def interpret(sources, targets, size):
    scalars = kernel.scalars_for(sources, targets, size)
    assert not ((sources | targets) % scalars.word_bytes).any()
    tables = torch.from_numpy(sources), torch.from_numpy(targets)
    InterpretedFunction(kernel.copy_pages)[(kernel.PROGRAMS,)](*tables, *scalars)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    sizes=st.lists(st.sampled_from([1, 8, 100, 584, 4096, 8448]), min_size=1, max_size=3),
    padding=st.sampled_from([0, 0, 64, 3]),
    by_block=st.booleans(),
    blocks=st.lists(st.integers(SKIP, BLOCKS - 1), min_size=2, unique=True),
    to_device=st.booleans(),
)
@example([41984, 8448], 0, False, list(range(BLOCKS)), True)  # each program takes several tiles
def test_it_is_exact_on_random_layouts(sizes, padding, by_block, blocks, to_device):
    random, padded = np.random.default_rng(0), [size + padding for size in sizes]
    kv, pool = aligned_bytes(BLOCKS * sum(padded)), aligned_bytes((BLOCKS + 2) * sum(sizes) + 64)
    kv[:], pool[:] = random.integers(0, 256, kv.size), random.integers(0, 256, pool.size)
    starts = np.cumsum([0, *padded[:-1]]) * (1 if by_block else BLOCKS)
    strides = [sum(padded)] * len(sizes) if by_block else padded

    expected_kv, expected_pool, place = kv.copy(), pool.copy(), 64
    for block in blocks:
        for start, stride, size in zip(starts, strides, sizes, strict=True):
            page = slice(start + block * stride, start + block * stride + size)
            if block != SKIP and to_device:
                expected_kv[page] = pool[place : place + size]
            elif block != SKIP:
                expected_pool[place : place + size] = kv[page]
            place += size

    layers = list(map(Pages, (starts + kv.ctypes.data).tolist(), strides, sizes))
    copies = Layout([layers], BLOCKS).plan([ChunkCopy(0, b"", blocks)], [64], pool.ctypes.data)
    for size in set(copies.sizes.tolist()):
        device, host = (column[copies.sizes == size] for column in copies[:2])
        interpret(*((host, device) if to_device else (device, host)), size)
    assert np.array_equal(kv, expected_kv) and np.array_equal(pool, expected_pool)


@pytest.mark.parametrize("architecture", [80, 90, 120])
@pytest.mark.parametrize(("word_bytes", "store"), [(8, "st.global.b64"), (1, "st.global.b8")])
def test_it_compiles(architecture, word_bytes, store):
    compiled = kernel.compile_for(architecture, word_bytes)
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{architecture}" in compiled.asm["ptx"] and store in compiled.asm["ptx"]


def test_a_batch_that_it_cannot_count_is_refused():
    with pytest.raises(CopyError, match="too large"):
        kernel.scalars_for(np.array([0]), np.array([0]), (1 << 31) + 1)
