"""What a worker's weights are now, whatever their files say."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.parameter import SharedWeightParameter

from kvtier.engine.identity import checksum

_MOST_SHRINKING = 8  # from 32 bits to 4
_TORCH_FIELDS = vars(torch.nn.Module()).keys()


def checksum_of(worker: Any) -> str | None:
    return checksum.of_rank(_all_weights(worker))


def _all_weights(worker: Any) -> Iterator[torch.Tensor]:
    models = [worker.get_model()]
    if worker.vllm_config.speculative_config is not None:
        models.append(worker.get_draft_model())
    for model in models:
        if model is not None:
            for layer in model.modules():
                yield from _weights(layer)


def _weights(layer: Any) -> list[torch.Tensor]:
    """A layer that has given up a parameter has repacked it, and holds it in some attribute."""
    parameters = dict(layer.named_parameters(recurse=False))
    if "cpu_linear" in vars(layer) and not layer.weight.numel():
        parameters["weight"] = _response(layer)
        return list(parameters.values())
    found = [*_within(parameters), *checksum.saved_buffers(layer)]
    declared, _ = get_layerwise_info(layer).restore_metadata
    kept = {name for name, each in parameters.items() if each.numel()}
    given_up = [each for name, each in declared.items() if name not in kept]
    # An attention layer's KV scales become buffers, and its attributes have the KV itself.
    if _bytes(given_up) and not isinstance(layer, AttentionLayerBase):
        found += _repacked(layer)
    if _bytes(found) * _MOST_SHRINKING < _bytes(given_up):
        raise LookupError(f"a {type(layer).__name__} keeps them out of reach")
    return found


def _repacked(layer: Any) -> Iterator[torch.Tensor]:
    owners = [layer]
    if hasattr(layer, "quant_method") and layer.quant_method is not None:
        owners.append(layer.quant_method)
    for owner in owners:
        yield from _within([v for name, v in vars(owner).items() if name not in _TORCH_FIELDS])


def _within(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, SharedWeightParameter):
        yield from value.partitions.values()
    elif isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each)
    elif "triton_kernels" in type(value).__module__:  # MXFP4's weights and scales
        yield from _within(vars(value))


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _response(linear: Any) -> torch.Tensor:
    """The CPU's kernels keep a packed weight out of reach, so it is known by what it does."""
    is_whole = isinstance(linear, ReplicatedLinear)
    width = linear.input_size if is_whole else linear.input_size_per_partition
    probe = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
    response: torch.Tensor = linear.cpu_linear(probe.to(linear.params_dtype), linear.weight, None)
    return response
