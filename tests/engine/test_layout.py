"""Every layout that vLLM's back ends produce, against a naive copy through torch's indexing."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheTensor, create_kv_cache_views
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvtier.engine.copiers.base import NO_FENCE
from kvtier.engine.copiers.copier import Copier
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.layout import Layout, Pages
from kvtier.engine.transfer import ChunkCopy
from kvtier.errors import UserError
from kvtier.protocol import SKIP

BLOCKS = 9


def views_of(name, layers, block_tokens, heads, head_size, dtype, splits, padding, seed):
    """vLLM's own views of one allocation, which is full of random bytes."""
    shape = {"num_kv_heads": heads, "head_size": head_size, "dtype": dtype}
    spec = FullAttentionSpec(block_tokens, **shape)
    if padding:
        spec = FullAttentionSpec(
            block_tokens, page_size_padded=spec.page_size_bytes + padding, **shape
        )
    page, size = spec.page_size_bytes, spec.page_size_bytes * layers * BLOCKS
    strides = (page * BLOCKS, page) if name[0] == "L" else (page, page * layers)
    tensor = KVCacheTensor(size, [str(n) for n in range(layers)], *strides)
    raw = torch.from_numpy(np.random.default_rng(seed).integers(-128, 127, size, np.int8))
    kernel = block_tokens // splits
    return raw, create_kv_cache_views(raw, spec, BLOCKS, KVCacheLayout[name], tensor, kernel)


def layout_of(views):
    runs = [
        Pages.runs_of(v.data_ptr(), v.shape, v.stride(), v.element_size(), BLOCKS) for v in views
    ]
    return Layout([[pages for run in runs for pages in run]], BLOCKS)


@st.composite
def shapes(draw):
    name = draw(st.sampled_from(["LBNHC", "LBHNC", "BLNHC", "BLHNC"]))
    padding = draw(st.sampled_from([0, 0, 64]))
    return {
        "name": name,
        "layers": draw(st.integers(1, 3)),
        "block_tokens": draw(st.sampled_from([16, 32, 48, 64, 128, 256])),
        "heads": draw(st.sampled_from([1, 2, 3])),  # one head stands for MLA
        "head_size": draw(st.sampled_from([1, 6, 64])),
        "dtype": draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32])),
        "splits": draw(st.sampled_from([1, 2, 4])) if name[0] == "L" and not padding else 1,
        "padding": padding,
    }


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(shapes(), st.permutations(range(BLOCKS)), st.permutations(range(BLOCKS)), st.integers(0, 6))
def test_blocks_arrive_whole_and_nothing_else_changes(shape, sources, targets, skipped):
    (_, old), (raw, new) = views_of(**shape, seed=1), views_of(**shape, seed=2)
    expected_raw, expected = views_of(**shape, seed=2)
    sources, targets, splits = sources[:6], targets[:6], shape["splits"]
    targets[skipped : skipped + 1] = [SKIP] * (skipped < 6)
    for source, target in zip(sources, targets, strict=True):
        for before, after in zip(old, expected, strict=True) if target != SKIP else ():
            rows = before.view(torch.uint8)[source * splits : (source + 1) * splits]
            after.view(torch.uint8)[target * splits : (target + 1) * splits] = rows

    slot = 3 * layout_of(old).block_bytes[0]
    pool = np.zeros(2 * slot + 7, np.uint8)
    for views, blocks, to_device in ((old, sources, False), (new, targets, True)):
        chunks = [ChunkCopy(0, bytes(16), blocks[:3]), ChunkCopy(0, bytes(16), blocks[3:])]
        copies = layout_of(views).plan(chunks, [slot + 7, 0], pool.ctypes.data)
        path = Cpu().open("batch")
        copier = Copier(Cpu(), dict.fromkeys(copies.sizes.tolist(), (path,)), to_device)
        for batch in copier.submit(copies, NO_FENCE, Mock(is_locked=lambda pool: pool > 0)):
            batch.result()
        copier.stop()
    assert torch.equal(raw, expected_raw)


def test_the_layers_of_a_contiguous_block_are_one_copy_and_aliases_none():
    _, views = views_of("BLHNC", 3, 16, 2, 8, torch.bfloat16, 1, 0, 0)
    copies = layout_of([*views, views[0]]).plan([ChunkCopy(0, bytes(16), [4])], [0], 0)
    assert copies.sizes.tolist() == [3 * 16 * 2 * 16 * 2]


def test_padding_between_the_parts_of_a_block_is_left_alone():
    raw = torch.zeros(2 * BLOCKS, 1, 20, 8, dtype=torch.uint8)
    copies = layout_of([raw[:, :, :16]]).plan([ChunkCopy(0, bytes(16), [3])], [0], 0)
    assert (copies.device - raw.data_ptr()).tolist() == [6 * 160, 7 * 160]
    assert (copies.pool.tolist(), copies.sizes.tolist()) == ([0, 128], [128, 128])


def test_a_block_in_several_chunks_is_refused():
    heads_first = torch.zeros(2, BLOCKS, 16, 8).transpose(0, 1)
    with pytest.raises(UserError, match="not in one piece"):
        layout_of([heads_first])


def test_a_block_beyond_the_device_is_never_copied():
    with pytest.raises(IndexError):
        layout_of([torch.zeros(BLOCKS, 1, 16, 8)]).plan([ChunkCopy(0, bytes(16), [BLOCKS])], [0], 0)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 300), st.sampled_from(Cpu().paths))
def test_a_copy_of_any_alignment_is_exact(source, target, size, path):
    old, new = np.arange(400).astype(np.uint8) | 1, np.zeros(400, np.uint8)
    expected = new.copy()
    expected[target : target + size] = old[source : source + size]
    addresses = np.array([[old.ctypes.data + source], [new.ctypes.data + target]])
    Cpu().open(path).load(*addresses, size)
    assert np.array_equal(new, expected)
