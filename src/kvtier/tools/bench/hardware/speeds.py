"""How fast KV moves between the engine, the pool and the disk."""

import itertools
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.tools.bench.hardware import limits, rig
from kvtier.tools.bench.hardware.rig import CHUNK_BYTES
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import hashes_of

_MEMORY_TARGET = 100e6


def copies(block_tokens: int, chunks: int = 128, repeats: int = 15) -> list[Figure]:
    """Whole transfers of scattered blocks, with the server's grants, against memcpy."""
    size, numbers = chunks * CHUNK_BYTES, itertools.count()
    memcpy, prefix_hashes = limits.memcpy(size), hashes_of("loaded", chunks)
    with scratch_server(2 * size) as server, rig.engine_for(server, chunks, block_tokens) as engine:
        blocks = random.Random(0).sample(range(count := engine.kv.shape[1]), count)

        def load() -> float:
            return size / rig.timed(lambda: engine.load(prefix_hashes, blocks), chunks)

        def store() -> float:
            new = hashes_of(f"stored {next(numbers)}", chunks)
            return size / rig.timed(lambda: engine.store(new, blocks), chunks)

        engine.store(prefix_hashes, blocks)
        return [
            rig.in_turns(f"{way}, block size {block_tokens}", "B/s", ours, memcpy, repeats)
            for way, ours in (("pool to engine", load), ("engine to pool", store))
        ]


def disk(directory: Path, chunks: int = 224, repeats: int = 7) -> list[Figure]:
    """Against fio on the same files. The server's memory is read after this work."""
    size, prefix_hashes = chunks * CHUNK_BYTES, hashes_of("disk", chunks)
    with (
        TemporaryDirectory(dir=directory) as folder,
        scratch_server(size * 3 // 2, "--disk", folder, "--disk-size", f"{2 * size}B") as server,
        rig.engine_for(server, 8) as engine,
    ):
        rig.write_down(server, engine, prefix_hashes, "disk")
        fio = limits.fio(Path(folder))
        speed = rig.in_turns(
            "disk to pool",
            "B/s",
            lambda: rig.read_speed(server, engine, prefix_hashes),
            fio,
            repeats,
        )
        memory = rig.own_memory(server)
    return [
        speed,
        Figure("server memory beside the pool", memory, "B", "lower", [], _MEMORY_TARGET),
    ]
