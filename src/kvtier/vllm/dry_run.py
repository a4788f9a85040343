"""Starts an engine as far as its KV groups, with no weights and no device memory.

It changes vLLM's and torch's global state, so it needs a process of its own.
"""

import contextlib
import dataclasses
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from pydantic import ValidationError
from torch.overrides import TorchFunctionMode
from vllm.config import CompilationMode, ParallelConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase

from kvtier.errors import UserError
from kvtier.protocol.geometry import Group
from kvtier.vllm import compat, support

_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")


def config_of(arguments: list[str]) -> Any:
    """The config that `vllm` makes of its arguments, if kvtier serves it."""
    parser, serve = _Parser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(arguments)
    serve.validate(parsed)
    parsed.model = parsed.model_tag or parsed.model
    try:
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(
            UsageContext.OPENAI_API_SERVER, headless=parsed.headless
        )
    except ValidationError as error:  # its own text buries the cause
        first = error.errors()[0]
        words = [*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")]
        raise UserError(f"vllm serve: {': '.join(words)}") from None
    support.check_engine(config)
    return config


def stored_groups(config: Any, folder: Path) -> tuple[list[tuple[Group, int]], bool]:
    """Each group with the bytes that one machine stores of a block, and if a draft is left out."""
    parallel = config.parallel_config
    config.parallel_config = ParallelConfig(
        is_moe_model=parallel.is_moe_model, enable_expert_parallel=parallel.enable_expert_parallel
    )
    config.compilation_config.mode = CompilationMode.NONE
    config.cache_config.num_gpu_blocks_override = None  # it is meant for a rank's share
    parallel_state.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
    with set_current_vllm_config(config):
        parallel_state.initialize_model_parallel()
        _build(config, config.model_config)
        draft_left_out = not _add_draft(config)
        current_platform.update_block_size_for_backend(config)
        executor = _Executor(config)
        core = SimpleNamespace(model_executor=executor, collective_rpc=executor.collective_rpc)
        planned = EngineCore._initialize_kv_caches(core, config)
    groups = support.groups_of(config, planned, _manager(config, planned))
    # The scheduler's copy may have one spec for a group whose layers differ.
    specs = [list(compat.layer_specs(each).values()) for each in executor.planned.kv_cache_groups]
    ranks = _ranks_stored(parallel, [spec for group in specs for spec in group])
    stored = []
    for group, layers in zip(groups, specs, strict=True):
        pages = (_page_bytes(spec) / _parts(parallel, spec) for spec in layers)
        stored.append((group, 0 if group.rebuilt else round(ranks * sum(pages))))
    return stored, draft_left_out


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"vllm serve: {message}")


class _OnMeta(TorchFunctionMode):
    """Some layers name the GPU for their buffers, and an engine may have filled it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") not in (None, "cpu", torch.device("cpu")):
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


class _Unused:
    """For CUDA's streams and events. Real ones need a context, and that needs device memory."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _build(config: Any, model_config: Any) -> None:
    """The layers enter themselves in the config."""
    with (
        set_default_torch_dtype(model_config.dtype),
        torch.device("meta"),
        _OnMeta(),
        mock.patch.multiple(torch.cuda, Stream=_Unused, Event=_Unused),
    ):
        initialize_model(config, model_config=model_config)


def _add_draft(config: Any) -> bool:
    """False if there is a draft model with KV that cannot be built like the target."""
    draft = config.speculative_config
    if draft is None or draft.method in _DRAFTS_WITHOUT_KV:
        return True
    layers = config.compilation_config.static_forward_context
    targets = set(layers)
    if draft.method in ("mtp", "eagle", "eagle3"):
        with contextlib.suppress(Exception):
            _build(config, draft.draft_model_config)
            for name in layers.keys() - targets:
                layers[name].is_draft_layer = True  # from 0.35, it decides their groups
            return True
    for name in layers.keys() - targets:
        del layers[name]
    return False


class _Executor(Executor):
    """Answers for a worker with ample memory, so that vLLM's own start-up plans the groups."""

    planned: Any

    def _init_executor(self) -> None:
        """There is no worker to start."""

    def check_health(self) -> None:
        """Nor one to check."""

    def collective_rpc(self, method: str, args: Any = ()) -> list[Any]:
        config = self.vllm_config
        match method:
            case "get_kv_cache_spec":  # until 0.34
                return [attn_utils.get_kv_cache_spec(config)]
            case "get_kv_cache_layer_configs":  # from 0.35
                return [attn_utils.get_kv_cache_layer_configs(config)]
            case "get_supported_kv_cache_layouts":
                return [WorkerBase.get_supported_kv_cache_layouts(self)]
            case "extensible_kv_cache_unsupported_reason":  # from 0.34
                return ["no memory is allocated"]
            case "determine_available_memory":
                return [1 << 44]
            case "initialize_from_config":
                self.planned = args[0][0]
        return []


def _manager(config: Any, planned: Any) -> Any:
    block_tokens, hash_tokens = resolve_kv_cache_block_sizes(planned, config)
    return KVCacheManager(
        dataclasses.replace(planned, num_blocks=2),  # it makes an object for each
        max_model_len=config.model_config.max_model_len,
        scheduler_block_size=block_tokens,
        hash_block_size=hash_tokens,
        max_in_flight_tokens=config.max_in_flight_tokens,
        enable_caching=config.cache_config.enable_prefix_caching,
    )


def _page_bytes(spec: Any) -> int:
    """Without padding, which is not copied."""
    return int(spec.num_heads * spec.num_states * spec.state_content_size_bytes)


def _parts(parallel: Any, spec: Any) -> int:
    """Into how many parts a stage's ranks split a layer. Further ranks hold copies."""
    ranks: int = parallel.tensor_parallel_size
    if isinstance(spec, MambaSpec):
        return 1 if spec.tp_replicated else ranks
    by_token = parallel.decode_context_parallel_size if spec.dcp_sharded else 1
    return int(min(ranks, spec.max_tp_shards or spec.num_kv_heads) * by_token)


def _ranks_stored(parallel: Any, specs: list[Any]) -> float:
    """How many ranks' KV one machine stores, where a rank of one stage of two counts as half."""
    ranks = parallel.world_size / parallel.nnodes_within_dp
    # As in `kv_tp_replicas`: ranks share their chunks only if all layers declare themselves copies.
    declared = all(isinstance(spec, AttentionSpec) and spec.max_tp_shards for spec in specs)
    if declared and all(_parts(parallel, spec) == 1 for spec in specs):
        ranks = max(1, ranks / parallel.tensor_parallel_size)
    return float(ranks / parallel.pipeline_parallel_size)
