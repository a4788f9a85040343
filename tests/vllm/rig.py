"""vLLM's real engine core and scheduler, with our connector on both sides and real KV tensors.

Only the executor and the model are doubles. Connectors are called by the V2 runner's own
`ActiveKVConnector`, and the device is the late-copy double of a GPU.
"""

import contextlib
import copy
import inspect
import itertools
import json
import os
import random
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from kvtier.protocol import SOURCES
from kvtier.vllm import compat
from kvtier.vllm.metadata import engine_name
from tests.support.late_gpu import LateGpu
from tests.vllm import fake_model
from tests.vllm.fake_model import LAYERS, NEWEST, VOCABULARY, Layer, next_token

_numbers = itertools.count()
_INDEXED = "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters  # until 0.33


def prompt(tokens):
    return random.Random(next(_numbers)).choices(range(VOCABULARY), k=tokens)


def write_model(folder, weights=b"first"):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config |= {"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 64}
    config |= {"vocab_size": VOCABULARY, "max_position_embeddings": 8192}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_old_file(folder / "model.bin", weights)
    return folder


def write_old_file(path, content):
    """As if from before this process, which stands for the engine's, had started."""
    path.write_bytes(content)
    os.utime(path, (1e9, 1e9 + next(_numbers)))


@dataclass
class Answer:
    id: str
    prompt: list
    tokens: list = field(default_factory=list)
    cached: int = 0
    params: dict | None = None
    finish_reason: object = None
    sources: dict | None = None  # of this request, if it was asked alone


class Worker:
    def __init__(self, rig, config, rank):
        self.rig, self.gpu, self.config = rig, LateGpu(), copy.copy(config)
        self.config.parallel_config = parallel = copy.copy(config.parallel_config)
        parallel.rank = rank
        self.vllm_config = self.config
        if rig.sockets:  # each machine is launched with a config of its own
            self.config.instance_id += str(machine := rank // parallel.local_world_size)
            self.config.kv_transfer_config = transfer = copy.deepcopy(config.kv_transfer_config)
            transfer.kv_connector_extra_config["socket"] = str(rig.sockets[machine])
        self.gpu.fault = rig.fault
        stage, self.rank = divmod(rank, parallel.tensor_parallel_size)
        kinds = LAYERS[rig.kind] if isinstance(rig.kind, str) else rig.kind(config)
        if not isinstance(kinds, dict):
            kinds = {f"model.layers.{n}.attn": kind for n, kind in enumerate(kinds)}
        stages = parallel.pipeline_parallel_size
        self.kinds = {
            name: kind
            for n, (name, kind) in enumerate(kinds.items())
            if n * stages // len(kinds) == stage
        }

    def get_kv_cache_spec(self):
        cache = self.config.cache_config
        dtype = self.config.model_config.dtype if cache.cache_dtype == "auto" else torch.uint8
        self.layers = {
            n: fake_model.layer_config(k, cache.block_size, dtype) for n, k in self.kinds.items()
        }
        return self.layers

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_model(self):
        weights = torch.tensor(list(self.rig.weights), dtype=torch.uint8)
        return torch.nn.ParameterList([torch.nn.Parameter(weights, requires_grad=False)])

    def get_draft_model(self):
        return None

    def reload_weights(self, weights_path):
        self.rig.weights = Path(weights_path, "model.bin").read_bytes()

    def get_supported_kv_cache_layouts(self):
        return [self.rig.layout]

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, configs):
        config = configs[self.config.parallel_config.rank]
        views = allocate_kv_cache(config, torch.device("cpu"), KVCacheLayout[self.rig.layout])
        for view in views.values():
            self.gpu.adopt(view.untyped_storage().data_ptr(), view.untyped_storage().nbytes())
        ranks = self.rank, self.config.parallel_config.decode_context_parallel_size
        self.groups = [
            [
                Layer(name, self.kinds[name], self.layers[name], spec, views[name], *ranks)
                for name, spec in compat.layer_specs(group).items()
            ]
            for group in config.kv_cache_groups
        ]
        if self.config.kv_transfer_config is None:
            self.runner = NO_OP_KV_CONNECTOR
            return
        size = self.config.parallel_config.tensor_parallel_size
        group = SimpleNamespace(rank_in_group=self.rank, world_size=size)
        with mock.patch.object(parallel_state, "_TP", group):  # NIXL asks it for the rank
            self.connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, config
            )
        with (
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector),
            mock.patch("kvtier.engine.copiers.devices.device_for", return_value=self.gpu.device()),
        ):
            self.runner = ActiveKVConnector(self.config, views)

    def get_kv_connector_handshake_metadata(self):
        metadata = self.connector.get_handshake_metadata()
        return metadata and {(0, self.rank): metadata}

    def execute(self, step, batch, output):
        def forward():
            for name, tables, state, start, *more in batch:
                for table, layers in zip(tables, self.groups, strict=True):
                    wrong = [
                        each.name for each in layers if not each.run(table, state, start, *more)
                    ]
                    self.rig.wrong += [(name, start, self.rank, layer) for layer in wrong]

        def zero():
            views = [layer.view for layer in itertools.chain(*self.groups)]
            for view in views:
                view[step.new_block_ids_to_zero or []] = 0
            for view, (source, target) in itertools.product(
                views, step.kv_cache_block_copies or ()
            ):
                view[target] = view[source]

        self.gpu.compute(zero)
        if not batch:
            return self.runner.no_forward(step)
        self.runner.pre_forward(step)
        self.runner.finish_forward()
        output = copy.copy(output)
        output.kv_connector_output = self.runner.post_forward(step.finished_req_ids)
        self.gpu.compute(forward)  # as late as a draft model runs
        if NEWEST and (take_results := self.runner.transfer_results_taker()):
            take_results(output)
        return output


class FakeExecutor(Executor):
    supports_pp = True
    rig = None

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def _init_executor(self):
        self.rig = FakeExecutor.rig
        ranks = range(self.parallel_config.world_size)
        self.workers = [Worker(self.rig, self.vllm_config, rank) for rank in ranks]
        self.drafts, self.verified, self.started = None, {}, set()

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
        if callable(method):
            return [method(worker, *args, **kwargs or {}) for worker in self.workers]
        calls = [getattr(worker, method, lambda *_, **__: None) for worker in self.workers]
        return [call(*args, **kwargs or {}) for call in calls]

    def compile_or_warm_up_model(self):
        return []

    def check_health(self):
        pass

    supported_tasks = ("generate",)

    def execute_model(self, step, non_block=False):
        scheduler, batch, sampled = self.rig.scheduler, [], {}
        self.drafts = DraftTokenIds([], [])
        self.rig.computed += step.total_num_scheduled_tokens
        free = self.rig.blocks.get_num_free_blocks()
        self.rig.most_blocks = max(self.rig.most_blocks, self.rig.blocks.num_gpu_blocks - 1 - free)
        for name, count in step.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            seed, end = self.rig.seed_of(request), request.num_computed_tokens
            drafts = step.scheduled_spec_decode_tokens.get(name, [])
            # Asynchronous scheduling hopes that drafts in flight hold, and leaves the next to us.
            is_blind = self.scheduler_config.async_scheduling and name in self.verified
            if is_blind:
                end = min(end, self.verified[name] + count)
            tokens, sampled[name] = list(request.all_token_ids), []
            while len(tokens) < end - len(drafts):  # sampled by a step that is still in flight
                tokens.append(next_token(seed, tokens))
            for draft in [*drafts, None] if end >= len(tokens) else []:
                tokens.append(next_token(seed, tokens))
                sampled[name].append(tokens[-1])
                if not (tokens[-1] % 3 if is_blind else draft == tokens[-1]):
                    break
            if sampled[name] and self.speculative_config:
                self.verified[name] = len(tokens) - 1
                guess = next_token(seed, tokens)
                self.drafts.req_ids.append(name)
                self.drafts.draft_token_ids.append([guess, (guess * len(tokens)) % VOCABULARY])
            state = fake_model.states(seed, (tokens + [0] * end)[: end + 1])
            if len(sampled[name]) <= len(drafts) and drafts:
                state[len(tokens) :] += 1  # rejected guesses leave wrong KV behind
            tables = scheduler.kv_cache_manager.get_block_ids(name)
            reads = self.rig.rereads or name not in self.started
            self.started.add(name)
            more = request.replay_start, sampled[name], reads
            batch.append((name, tables, state, end - count, *more))
        index = {"req_id_to_index": {n: i for i, n in enumerate(sampled)}} if _INDEXED else {}
        output = ModelRunnerOutput(list(sampled), sampled_token_ids=[*sampled.values()], **index)
        outputs = [copy.copy(worker.execute(step, batch, output)) for worker in self.workers]
        self.future = Future()
        aggregator = self.kv_output_aggregator
        self.future.set_result(aggregator.aggregate(outputs) if aggregator else outputs[0])
        return self.future

    def sample_tokens(self, grammar, non_block=False):
        return self.future

    def take_draft_token_ids(self):
        return self.drafts

    def shutdown(self):
        for worker in self.workers:
            if hasattr(worker, "connector"):
                worker.connector.shutdown()


class Rig:
    fault = staticmethod(lambda batch: None)  # planted in every worker's GPU
    rereads = True  # if not, only a request's first step checks the KV before it: far faster

    def __init__(
        self,
        model,
        connector,
        kind="full",
        layout="LBNHC",
        blocks=256,
        speed=100,
        sockets=(),
        **arguments,
    ):
        """The fake model takes no time, so it is given a prefill `speed`. None has it measured.

        `kind` names a list in `LAYERS`, or makes one from vLLM's config, or a dict by layer name.
        With `sockets`, the engine spans one machine for each.
        """
        self.sockets = sockets
        self.kind, self.layout, self.wrong, self.answers = kind, layout, [], {}
        self.weights = (model / "model.bin").read_bytes()
        self.counted = dict.fromkeys(SOURCES, 0)
        self.stats, self.computed, self.most_blocks = [], 0, 0
        defaults = {"block_size": 64, "max_num_batched_tokens": 512, "max_num_seqs": 16}
        defaults |= {"async_scheduling": True, "enable_prefix_caching": True, "max_model_len": 4096}
        with (
            mock.patch.object(CpuPlatform, "check_and_update_config"),
            mock.patch.object(VllmConfig, "use_v2_model_runner", True, create=True),
            mock.patch.object(VllmConfig, "_validate_v2_model_runner", create=True),
            mock.patch.object(FakeExecutor, "rig", self),
            mock.patch.dict(os.environ, {"KVTIER_PREFILL_SPEED": str(speed)} if speed else {}),
            mock.patch("vllm.v1.engine.core.freeze_gc_heap"),
            mock.patch("vllm.v1.engine.core.enable_envs_cache"),
            # A new process would import all of vLLM for this, only to keep CUDA out of ours.
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f()),
        ):
            config = EngineArgs(
                model=str(model),
                skip_tokenizer_init=True,
                enforce_eager=True,
                num_gpu_blocks_override=blocks,
                distributed_executor_backend=FakeExecutor,
                kv_transfer_config=connector and KVTransferConfig(**connector),
                **defaults | arguments,
            ).create_engine_config()
            config.parallel_config.nnodes = len(sockets) or 1
            if isinstance(kind, str) and "recurrent" in kind:
                config.cache_config.mamba_block_size = config.cache_config.block_size
                config.cache_config.mamba_cache_mode = "align"
            self.core = EngineCore(config, FakeExecutor, True)
        self.scheduler, self.workers = self.core.scheduler, self.core.model_executor.workers
        self.blocks = self.scheduler.kv_cache_manager.block_pool
        if connector is None:
            return
        children = getattr(self.scheduler.connector, "sub_connectors", [self.scheduler.connector])
        (self.side,) = (child._scheduler for child in children if hasattr(child, "_scheduler"))
        self.tracker = self.side.tracker

    @property
    def name(self):
        return engine_name(self.core.vllm_config)

    def close(self):
        self.core.model_executor.shutdown()
        self.scheduler.shutdown()

    def seed_of(self, request):
        lora = request.lora_request
        return self.weights + (Path(lora.lora_path, "adapter.bin").read_bytes() if lora else b"")

    def add(self, tokens, max_tokens=1, params=None, sampling=None, **arguments):
        extra = {"kv_transfer_params": dict(params)} if params else arguments.pop("xargs", None)
        chosen = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling or {})
        name, hasher = f"request-{next(_numbers)}", self.core.request_block_hasher
        request = Request(name, list(tokens), chosen, None, block_hasher=hasher, **arguments)
        self.answers[name] = Answer(name, list(tokens))
        self.core.add_request(request)
        return self.answers[name]

    def abort(self, *answers):
        self.core.abort_requests([answer.id for answer in answers])

    def step(self):
        outputs, computed = self.core.step_fn()
        self.core.post_step(computed)
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                answer = self.answers[output.request_id]
                answer.tokens += output.new_token_ids
                answer.params, answer.finish_reason = (
                    output.kv_transfer_params,
                    output.finish_reason,
                )
                if output.prefill_stats:
                    answer.cached = output.prefill_stats.num_cached_tokens
            if stats := batch.scheduler_stats:
                self.stats.append(stats)
                data = stats.kv_connector_stats or {}
                ours = data.get("KVTierConnector", data)  # MultiConnector names its children
                for source in ours.keys() - {"NixlPullConnector"}:
                    self.counted[source] += ours[source]
        if not computed:
            time.sleep(0.001)

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine never got there"
            self.step()

    def drain(self):
        """Run until idle. No step may have read wrong KV, and no block may still be held."""
        self.run_until(lambda: not (self.scheduler.has_requests() or self.core.batch_queue))
        for worker in self.workers:
            worker.gpu.synchronize()
        assert not self.wrong
        assert self.blocks.get_num_free_blocks() == self.blocks.num_gpu_blocks - 1

    def ask(self, tokens, *args, cold=True, **arguments):
        """One request alone. If `cold`, the device has nothing cached."""
        self.drain()
        if cold:
            assert self.core.reset_prefix_cache()
        before = dict(self.counted)
        answer = self.add(tokens, *args, **arguments)
        self.drain()
        assert str(answer.finish_reason) == "length"
        answer.sources = {s: n - before[s] for s, n in self.counted.items() if n != before[s]}
        return answer


@contextlib.contextmanager
def running(*args, **arguments):
    rig = Rig(*args, **arguments)
    try:
        yield rig
    finally:
        rig.close()
