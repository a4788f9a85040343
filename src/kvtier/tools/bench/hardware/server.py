"""What the server costs: its start, its recovery and its index. The limits here are targets."""

import contextlib
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.backends.disk import Disk
from kvtier.core.allocator import PAGE_BYTES
from kvtier.core.io import ChunkRef
from kvtier.errors import UserError
from kvtier.protocol import SKIP
from kvtier.protocol.keys import KEY_BYTES
from kvtier.tools.bench.hardware import limits, rig
from kvtier.tools.bench.results import Figure
from kvtier.tools.bench.scratch import scratch_server
from kvtier.tools.bench.stand_in import StandIn, hashes_of

_START_SECONDS = 1.0
_RECOVERY_SECONDS = 5.0
_CHUNK_BYTES = 500
_LOOKUP_MILLISECONDS = 1.0
_PREFIX_CHUNKS = 500


def start(pool: int = 1 << 30, repeats: int = 3) -> list[Figure]:
    def ready() -> float:
        began = time.perf_counter()
        with scratch_server(pool):
            return time.perf_counter() - began

    def limit() -> float:
        return _START_SECONDS + limits.touch_seconds(pool)

    return [rig.in_turns("server ready", "s", ready, limit, repeats)]


def recovery(directory: Path, files: int = 100_000, repeats: int = 3) -> list[Figure]:
    """The whole start. The files are empty, because only their names and ages are read."""

    def ready() -> float:
        began = time.perf_counter()
        with scratch_server(1 << 20, "--disk", folder, "--disk-size", "1TB") as server:
            seconds = time.perf_counter() - began
            if (found := server.status()["tiers"]["disk"]["chunks"]) != files:
                raise UserError(f"The server recovered {found} of {files} files")
        return seconds

    with TemporaryDirectory(dir=directory) as folder:
        disk, parent = Disk(folder), b""
        disk.close()
        for first_byte in range(256):
            (disk.root / f"{first_byte:02x}").mkdir(parents=True)
        for number in range(1, files + 1):
            ref = ChunkRef(os.urandom(KEY_BYTES), parent, PAGE_BYTES)
            Path(disk.path(ref)).touch()
            parent = ref.key if number % 80 else b""
        name = f"recovery of {files:,} files"
        return [rig.in_turns(name, "s", ready, lambda: _RECOVERY_SECONDS, repeats)]


def index(chunks: int = 1_000_000, repeats: int = 200) -> list[Figure]:
    """A real server whose pool is full of chunks of one page. Each lookup is of another prefix."""
    prefixes = [f"prefix {number}" for number in range(chunks // _PREFIX_CHUNKS)]
    with (
        scratch_server(chunks * PAGE_BYTES) as server,
        StandIn(server.socket, layers=1, block_tokens=256, page_bytes=PAGE_BYTES) as engine,
    ):
        empty = rig.own_memory(server)
        for prefix in prefixes:
            engine.look_up(prefix_hashes := hashes_of(prefix, _PREFIX_CHUNKS))
            engine.store(prefix_hashes, [SKIP] * _PREFIX_CHUNKS)
        rig.timed(lambda: server.status()["tiers"]["ram"]["chunks"], chunks)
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
