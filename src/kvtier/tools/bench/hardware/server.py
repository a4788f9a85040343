"""What the server costs: its start, its recovery and its index. The limits here are targets."""

import contextlib
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.protocol import SKIP
from kvtier.protocol.keys import SHARD_ID_BYTES
from kvtier.tools.bench import empty_files
from kvtier.tools.bench.hardware import limits, rig
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import StandIn, hashes_of

_START_SECONDS = 1.0
_RECOVERY_SECONDS = 5.0
_CHUNK_BYTES = 500
_LOOKUP_MILLISECONDS = 1.0
_PREFIX_CHUNKS = 500
_PAGE_BYTES = 4096


def start(pool: int = 1 << 30, repeats: int = 3) -> list[Figure]:
    def ready() -> float:
        began = time.perf_counter()
        with scratch_server(pool):
            return time.perf_counter() - began

    def limit() -> float:
        return _START_SECONDS + limits.touch_seconds(pool)

    return [rig.in_turns("server ready", "s", ready, limit, repeats)]


def recovery(directory: Path, files: int = 100_000, repeats: int = 3) -> list[Figure]:
    """From the start until the scan has ended. The server is ready long before."""

    def recovered() -> float:
        began = time.perf_counter()
        with scratch_server(1 << 20, "--disk", folder, "--disk-size", "1TB") as server:
            empty_files.wait_for_recovery(server, files)
            return time.perf_counter() - began

    with TemporaryDirectory(dir=directory) as folder:
        empty_files.create([Path(folder)], [os.urandom(SHARD_ID_BYTES)], files)
        name = f"recovery of {files:,} files"
        return [rig.in_turns(name, "s", recovered, lambda: _RECOVERY_SECONDS, repeats)]


def index(chunks: int = 1_000_000, repeats: int = 200) -> list[Figure]:
    """A real server whose pool is full of chunks of one page. Each lookup is of another prefix."""
    prefixes = [f"prefix {number}" for number in range(chunks // _PREFIX_CHUNKS)]
    with (
        scratch_server(chunks * _PAGE_BYTES) as server,
        StandIn(server.socket, layers=1, block_tokens=256, page_bytes=_PAGE_BYTES) as engine,
    ):
        empty = rig.own_memory(server)
        for prefix in prefixes:
            engine.look_up(prefix_hashes := hashes_of(prefix, _PREFIX_CHUNKS))
            engine.store(prefix_hashes, [SKIP] * _PREFIX_CHUNKS)
        rig.timed(lambda: server.state().tiers.ram.chunks, chunks)
        each = (rig.own_memory(server) - empty) / chunks

        def lookup() -> float:
            prefix_hashes = hashes_of(random.choice(prefixes), _PREFIX_CHUNKS)
            return 1000 * rig.lookup_seconds(engine, prefix_hashes, _PREFIX_CHUNKS)

        name = f"{_PREFIX_CHUNKS}-chunk lookup among {chunks:,}"
        with _on_another_core(server.pid):
            return [
                Figure("server memory per indexed chunk", each, "B", "lower", [], _CHUNK_BYTES),
                rig.in_turns(name, "ms", lookup, lambda: _LOOKUP_MILLISECONDS, repeats),
            ]


@contextlib.contextmanager
def _on_another_core(pid: int) -> Iterator[None]:
    """On a shared core, the answer would also wait for the bookkeeping that follows it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(pid, {min(cores)})
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
