"""What a worker's weights are now, whatever their files say."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.parameter import SharedWeightParameter

from kvtier.engine.identity.checksum import checksum

log = logging.getLogger(__name__)


def checksum_of(worker: Any) -> str | None:
    """None if they cannot be read. It never raises, which would leave vLLM's queues out of step."""
    try:
        models = [worker.get_model()]
        if worker.vllm_config.speculative_config is not None:
            models.append(worker.get_draft_model())
        modules = [module for model in models if model is not None for module in model.modules()]
        with torch.inference_mode():
            return checksum(tensor for module in modules for tensor in _tensors(module))
    except Exception as error:
        log.warning("kvtier: cannot read the weights in memory: %r", error)
        return None


def _tensors(module: Any) -> Iterator[torch.Tensor]:
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, SharedWeightParameter):
            yield from parameter.partitions.values()
        elif name == "weight" and parameter.is_cpu and not parameter.numel():
            yield _response(module)
        else:
            yield parameter


def _response(linear: Any) -> torch.Tensor:
    """The CPU's kernels keep a packed weight out of reach, so it is known by what it does."""
    is_whole = isinstance(linear, ReplicatedLinear)
    width = linear.input_size if is_whole else linear.input_size_per_partition
    probe = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
    response: torch.Tensor = linear.cpu_linear(probe.to(linear.params_dtype), linear.weight, None)
    return response
