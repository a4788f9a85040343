"""What the measurements share: an engine, and timing in turns."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from kvtier.errors import UserError
from kvtier.protocol import SKIP
from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.bench.hardware.limits import Sample
from kvtier.tools.bench.results import Better, Figure
from kvtier.tools.harness.processes import resident_bytes, wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.stand_in import StandIn

LAYERS = 36
TOKEN_BYTES = 512  # in each layer
CHUNK_BYTES = LAYERS * TOKEN_BYTES * CHUNK_TOKENS


def engine_for(server: CacheServer, chunks: int, block_tokens: int = 128) -> StandIn:
    engine = StandIn(
        server.socket,
        layers=LAYERS,
        blocks=chunks * CHUNK_TOKENS // block_tokens,
        block_tokens=block_tokens,
        page_bytes=block_tokens * TOKEN_BYTES,
    )
    # Random, so that nothing on the way can compress it.
    engine.kv[:] = np.random.default_rng(0).integers(0, 256, engine.kv.shape[1:], np.uint8)
    return engine


def in_turns(name: str, unit: str, ours: Sample, limit: Sample | None, repeats: int) -> Figure:
    """Medians of alternate samples, so that a busy spell on the machine slows both."""
    samples, limits = [], []
    for _ in range(repeats):
        samples.append(ours())
        if limit:
            limits.append(limit())
    beside = statistics.median(limits) if limits else None
    better: Better = "higher" if unit.endswith("/s") else "lower"
    return Figure(name, statistics.median(samples), unit, better, samples, beside)


def timed(move: Callable[[], int], chunks: int) -> float:
    """Seconds for a call that says how many chunks it has got."""
    began = time.perf_counter()
    moved = move()
    seconds = time.perf_counter() - began
    if moved != chunks:
        raise UserError(f"The measurement got {moved} chunks and not {chunks}: run kvtier doctor")
    return seconds


def lookup_seconds(engine: StandIn, prefix_hashes: list[bytes], hit: int) -> float:
    """From sending a lookup to an idle server until its answer is decoded."""
    engine.end_request()
    time.sleep(0.005)
    return timed(lambda: engine.look_up(prefix_hashes).hit, hit)


def write_down(server: CacheServer, engine: StandIn, prefix_hashes: list[bytes], tier: str) -> None:
    """Store chunks, from the same few blocks, until a lower tier has them all."""
    blocks = np.arange(len(prefix_hashes) * engine.chunk_blocks) % engine.kv.shape[1]
    timed(lambda: engine.store(prefix_hashes, blocks.tolist()), len(prefix_hashes))
    wait_until(lambda: not server.state().tiers.lower[tier].pending_writes, f"the {tier} tier")
    for queue in server.state().tiers.lower[tier].queues:
        if queue.last_error:
            raise UserError(f"Writing to {queue.name} failed: {queue.last_error}")


def read_speed(server: CacheServer, engine: StandIn, prefix_hashes: list[bytes]) -> float:
    """Bytes per second from a lookup until all is in the pool and checked."""

    def read() -> int:
        hit = engine.look_up(prefix_hashes).hit
        return hit and engine.load(
            prefix_hashes, [SKIP] * (len(prefix_hashes) * engine.chunk_blocks)
        )

    server.clear("ram")
    seconds = timed(read, len(prefix_hashes))
    engine.end_request()
    return len(prefix_hashes) * engine.chunk_bytes / seconds


def own_memory(server: CacheServer) -> int:
    """All that is resident but the pool."""
    return resident_bytes(server.pid, "Anon", "File")
