"""Copies against a plain pinned copy, their cost to a model, and the cost of starting."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from kvtier.engine.copiers.base import CopyError
from kvtier.engine.copiers.devices import device_for
from kvtier.engine.copiers.selftest import self_test
from kvtier.engine.copiers.trials import PAGE_SIZES
from kvtier.engine.layout import Layout, Pages
from kvtier.engine.transfer import Load, Store, Transfer
from kvtier.protocol.mapping import map_pool, populate
from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.bench.gpu.model import VOCABULARY, Transformer
from kvtier.tools.bench.gpu.rig import BLOCK_TOKENS, engine_for, finish_work, random_kv
from kvtier.tools.bench.hardware.rig import in_turns, timed
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.server import scratch_server
from kvtier.tools.harness.stand_in import StandIn, hashes_of

_LAYERS = 32
_CHUNK_BLOCKS = CHUNK_TOKENS // BLOCK_TOKENS
_LAUNCHES = 2000
_SELF_TEST_DEADLINE = 30.0


class Scale(NamedTuple):
    kv_bytes: int
    repeats: int
    model_width: int
    model_layers: int
    step_tokens: int
    window_seconds: float  # for which the model runs, with or without copies
    lock_bytes: int


FULL = Scale(2 << 30, 5, 2048, 16, 2048, 0.5, 4 << 30)
REHEARSAL = Scale(128 << 20, 3, 256, 2, 128, 0.1, 256 << 20)


class Traffic:
    """Transfers of all of an engine's KV, through scattered blocks."""

    def __init__(self, engine: StandIn, blocks: int) -> None:
        self._engine, self._numbers = engine, itertools.count(1 << 20)
        self._chunks = blocks // _CHUNK_BLOCKS
        self._blocks = random.Random(0).sample(range(blocks), blocks)
        self._prefix_hashes = hashes_of("loaded", self._chunks)
        self._running: set[type] = set()
        self.bytes = self._chunks * engine.chunk_bytes
        timed(lambda: engine.store(self._prefix_hashes, self._blocks), self._chunks)
        engine.look_up(self._prefix_hashes)
        engine.ticket = 0  # that one stays open, so that no store evicts what is loaded
        self._loaded = engine.copies(self._prefix_hashes, self._blocks)

    def load_speed(self) -> float:
        return self.bytes / timed(
            lambda: self._engine.load(self._prefix_hashes, self._blocks), self._chunks
        )

    def store_speed(self) -> float:
        prefix_hashes = self._new_hashes()
        return self.bytes / timed(
            lambda: self._engine.store(prefix_hashes, self._blocks), self._chunks
        )

    def keep_going(self) -> None:
        """Between steps, as an engine does: a load and a store are always under way."""
        self._take_finished()
        transfers: list[Transfer] = []
        if Load not in self._running:
            transfers.append(Load(next(self._numbers), 0, self._loaded))
        if Store not in self._running:
            copies = self._engine.copies(self._new_hashes(), self._blocks)
            transfers.append(Store(next(self._numbers), 0, copies))
        self._running.update(map(type, transfers))
        self._engine.shard.start(transfers)

    def drain(self) -> None:
        while self._running:
            time.sleep(0.001)
            self._take_finished()

    def _take_finished(self) -> None:
        for job in self._engine.shard.take_finished():
            self._running.remove(type(job.transfer))
            if job.missing:
                raise CopyError("a transfer failed beside the model: run kvtier doctor")

    def _new_hashes(self) -> list[bytes]:
        return hashes_of(f"stored {next(self._numbers)}", self._chunks)


def copies(place: torch.device, pages: str, scale: Scale) -> Iterator[Figure | str]:
    """Through a real server. The strings are the self-test's choices."""
    sizes = PAGE_SIZES[pages] * (_LAYERS // len(PAGE_SIZES[pages]))
    blocks = scale.kv_bytes // sum(sizes) // _CHUNK_BLOCKS * _CHUNK_BLOCKS
    kv = random_kv(place, sizes, blocks)
    with scratch_server(3 * scale.kv_bytes) as server, engine_for(server.socket, kv) as engine:
        yield engine.shard.summary
        traffic = Traffic(engine, blocks)
        pinned = torch.ones(traffic.bytes, dtype=torch.uint8, pin_memory=place.type != "cpu")
        plain = torch.ones_like(pinned, device=place, pin_memory=False)
        for way, ours, target, source in (
            ("load", traffic.load_speed, plain, pinned),
            ("store", traffic.store_speed, pinned, plain),
        ):
            limit = _plain_copy(target, source, place)
            yield in_turns(f"{way}, {pages} pages", "B/s", ours, limit, scale.repeats)
        yield from _beside_a_model(place, traffic, pages, scale)


def _plain_copy(
    target: torch.Tensor, source: torch.Tensor, place: torch.device
) -> Callable[[], float]:
    def speed() -> float:
        finish_work(place)
        began = time.perf_counter()
        target.copy_(source, non_blocking=True)
        finish_work(place)
        return source.numel() / (time.perf_counter() - began)

    return speed


def _beside_a_model(
    place: torch.device, traffic: Traffic, pages: str, scale: Scale
) -> Iterator[Figure]:
    blocks = scale.step_tokens // BLOCK_TOKENS
    model = Transformer(place, scale.model_layers, scale.model_width, blocks)
    tokens = torch.randint(VOCABULARY, (scale.step_tokens,), device=place)
    table, counter = torch.arange(blocks, device=place), torch.zeros(1, device=place)

    def token_speed(between_steps: Callable[[], None]) -> float:
        steps, began = 0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < scale.window_seconds:
            model.logits(tokens, table)
            between_steps()  # while the GPU works, as an engine does its bookkeeping
            finish_work(place)
            steps += 1
        traffic.drain()
        return steps * scale.step_tokens / seconds

    def slowest_launches(between_steps: Callable[[], None]) -> float:
        times = []
        for _ in range(_LAUNCHES):
            between_steps()
            began = time.perf_counter()
            counter.add_(1)
            times.append(time.perf_counter() - began)
            time.sleep(scale.window_seconds / _LAUNCHES)
        traffic.drain()
        return 1e6 * statistics.quantiles(times, n=100)[-1]

    token_speed(lambda: None)  # warms it up
    for name, unit, sample, repeats in (
        ("model speed", "tokens/s", token_speed, scale.repeats),
        ("99th percentile of a launch", "µs", slowest_launches, 1),
    ):
        busy, alone = partial(sample, traffic.keep_going), partial(sample, lambda: None)
        yield in_turns(f"{name} beside copies, {pages} pages", unit, busy, alone, repeats)


def locking(place: torch.device, scale: Scale) -> Iterator[Figure]:
    device, gigabytes = device_for(place), scale.lock_bytes / 1e9
    mapping, address = map_pool(-1, scale.lock_bytes)
    with mapping:
        populate(address, scale.lock_bytes)
        free, began = _free_bytes(place), time.perf_counter()
        device.lock(address, scale.lock_bytes)
        locked, taken = time.perf_counter(), free - _free_bytes(place)
        device.unlock(address)
        unlocked = time.perf_counter()
    yield Figure("time to lock a GB", (locked - began) / gigabytes, "s", "lower")
    yield Figure("time to unlock a GB", (unlocked - locked) / gigabytes, "s", "lower")
    yield Figure("device memory for a locked GB", taken / gigabytes, "B", "lower")


def _free_bytes(place: torch.device) -> int:
    return 0 if place.type == "cpu" else torch.cuda.mem_get_info(place)[0]


def self_test_time(place: torch.device) -> Iterator[Figure]:
    """With four page sizes. The first run also compiles, and is not counted."""
    sizes, blocks = [size for sizes in PAGE_SIZES.values() for size in sizes] * 8, 256
    kv = random_kv(place, sizes, blocks)
    layout = Layout([[Pages(t.data_ptr(), t.shape[1], t.shape[1]) for t in kv]], blocks)

    def seconds() -> float:
        began = time.perf_counter()
        self_test(device_for(place), layout, "auto", _SELF_TEST_DEADLINE)
        return time.perf_counter() - began

    seconds()
    yield in_turns("self-test", "s", seconds, None, 3)
