"""The scheduler's side serves an engine that is not vLLM, through its interfaces alone."""

import subprocess
import sys
from collections import Counter

import pytest

from kvtier import protocol
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.layout import Layout, Pages
from kvtier.engine.scheduler.prefill_speed import Batch
from kvtier.engine.scheduler.state import Access, Handoff, Phase
from kvtier.engine.scheduler.tracker import RequestTracker
from kvtier.engine.worker.shard import open_shard
from kvtier.protocol.geometry import Group
from kvtier.tools.harness.stand_in import aligned_bytes, hashes_of
from tests.support.servers import until

BLOCK_BYTES = 4096


class ToyRequest:
    """Two chunks and a bit, in blocks of a chunk each."""

    priority = output_tokens = fork = 0
    tenant = b""
    is_loading, shares_blocks = False, True
    tokens = prompt_tokens = 600
    most_cached = 599

    def __init__(self, name, blocks):
        self.id, self.blocks = name, blocks

    def tokens_on_device(self):
        return 0

    def block_tables(self):
        return [self.blocks]

    def fingerprint(self):
        return b""

    def hasher(self, salt, chunk_tokens):
        return self

    def prefix_hashes(self, tokens):
        return hashes_of("prompt", tokens // 256)


class ToyEngine:
    capacity = 8

    def __init__(self, socket):
        self.kv, self.held = aligned_bytes(8, BLOCK_BYTES), Counter()
        layout = Layout([[Pages(self.kv.ctypes.data, BLOCK_BYTES, BLOCK_BYTES)]], 8)
        worker = protocol.WorkerHello("toy", 0, (protocol.GroupShard(bytes(8), BLOCK_BYTES),))
        self.shard = open_shard(socket, worker, layout, Cpu, "auto", 30)
        hello = protocol.SchedulerHello("toy", "toy", "toy", "kv_both", {}, (Group(256),), 1)
        self.tracker = RequestTracker(socket, hello, self, None)

    def hold(self, blocks):
        self.held += Counter(blocks)

    def release(self, blocks):
        self.held -= Counter(blocks)

    def admit(self, name, blocks):
        state = self.tracker.arrive(ToyRequest(name, blocks), Access.FULL, Handoff(), None)
        until(lambda: self.tracker.plan_load(state, 0) is not None)
        return state, self.tracker.plan_load(state, 0)

    def copy(self, transfer):
        self.shard.start([transfer])
        until(self.shard.take_finished)


@pytest.fixture
def toy(lab):
    lab.server()
    engine = ToyEngine(str(lab.socket))
    yield engine
    engine.shard.stop()
    engine.tracker.close()


def test_a_prefix_is_stored_and_loaded_and_a_load_is_tried_once_for_each_start(toy):
    tracker = toy.tracker
    first, hit = toy.admit("first", [1, 2, 3])
    assert hit == 0
    toy.kv[1], toy.kv[2] = 11, 22
    tracker.start(first, cached=0, on_device=0)
    tracker.compute(first, 600)
    _, (store,) = tracker.end_step(Batch([range(600)]))
    tracker.finish(first, Phase.COMPLETED, 600)
    assert set(toy.held) == {1, 2, 3} and tracker.stores.will_free_blocks
    toy.copy(store)
    tracker.stores.reported(store.job, workers=1)
    assert not toy.held

    second, hit = toy.admit("second", [4, 5, 6])
    assert hit == 512
    tracker.order_load(second, second.request.block_tables())
    loads, _ = tracker.end_step(Batch())
    toy.copy(loads["second"])
    assert (toy.kv[4:6] == toy.kv[1:3]).all()
    assert tracker.plan_load(second, 0) == 0  # as after a failed load
    tracker.start(second, cached=0, on_device=0)
    tracker.preempt(second)
    until(lambda: tracker.plan_load(second, 0) == 512)
    tracker.start(second, cached=0, on_device=0)
    assert tracker.take_prompt_tokens() == {"computed": 1200}  # each prompt counts once


def test_the_command_and_the_schedulers_side_import_nothing_heavy():
    code = "import sys, kvtier.cli, kvtier.engine.scheduler.tracker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "vllm"} & set(modules)
