"""RAM that is lent to Mooncake is found in its client, and touched."""

import re
from pathlib import Path

import pytest

from kvtier.backends.mooncake import lent_range
from kvtier.tools.harness.processes import wait_until
from tests.remote.nodes import children_of, on


@on("mooncake")
def test_lent_ram_is_touched_before_anything_is_written_to_it(store, lending_node):
    lending = lending_node("512MiB")

    def private_bytes(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    def is_touched():
        return any(private_bytes(pid) >= 512 << 20 for pid in children_of(lending.server))

    wait_until(is_touched, "the lent RAM to be resident", 60)
    assert not store.names()


@pytest.mark.parametrize(
    ("sizes", "chosen"),
    [([8, 272, 40], 1), ([1024, 256], 1), ([300, 256, 255], 1), ([8, 1296], None)],
)
def test_no_other_memory_of_the_client_is_taken_for_the_lent_ram(sizes, chosen):
    spans = [(place << 40, size << 20) for place, size in enumerate(sizes)]
    maps = "".join(f"{at:x}-{at + size:x} rw-p 00000000 00:00 0\n" for at, size in spans)
    assert lent_range(maps.encode(), 256 << 20) == (chosen and spans[chosen])
