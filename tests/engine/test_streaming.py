import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.tools.harness.stand_in import aligned_bytes

streaming = pytest.importorskip("kvtier.engine.copiers.streaming")

SHIFTS = st.sampled_from([0, 0, 0, 0, 0, 64, 1, 40])
SIZES = st.sampled_from([0, 100, 512, 1024, 1024, 1024, 1100, 1536, 2000])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.tuples(SHIFTS, SHIFTS, SIZES), max_size=10))
def test_copies_that_take_turns_are_exact(copies):
    old = np.random.default_rng(0).integers(1, 256, (10, 4096), np.uint8)
    new = aligned_bytes(10, 4096)
    new[:] = 0
    expected, arguments = new.copy(), np.empty((3, len(copies)), np.int64)
    for n, (source, target, size) in enumerate(copies):
        expected[n, target : target + size] = old[n, source : source + size]
        arguments[:, n] = old[n].ctypes.data + source, new[n].ctypes.data + target, size
    streaming.batch_copy(*arguments)
    assert np.array_equal(new, expected)
