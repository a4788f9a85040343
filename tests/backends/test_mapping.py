import os

import pytest

from kvtier.protocol.mapping import create_memfd

SIZE = 1 << 20


def test_a_memfd_keeps_its_size_and_stays_out_of_child_processes():
    with open(create_memfd("sealed", SIZE), "r+b") as file:
        assert os.fstat(file.fileno()).st_size == SIZE
        assert not os.get_inheritable(file.fileno())
        for size in (SIZE - 1, SIZE + 1):
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_the_kernels_refusal_is_raised():
    with pytest.raises(OSError, match="memfd_create: Invalid argument"):
        create_memfd("too long a name" * 100, SIZE)
