"""The checksum finds weights wherever vLLM's layers put them after loading, or says it cannot."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from kvtier.vllm.worker.weights import checksum_of


def checksum(model):
    config = SimpleNamespace(speculative_config=None)
    return checksum_of(SimpleNamespace(get_model=lambda: model, vllm_config=config))


def wrapped(tensor):
    """As `triton_kernels` has it, which needs a GPU."""
    kind = dataclasses.make_dataclass("Wrapper", ["inner"])
    kind.__module__ = "triton_kernels.tensor"
    return kind(kind(tensor))


def repacked(value, move):
    layer = torch.nn.Linear(64, 64)
    layer.bias.data.zero_()
    layer.quant_method = SimpleNamespace()
    record_metadata_for_reloading(layer)
    del layer.weight
    move(layer, torch.full((64, 32), value, dtype=torch.uint8))
    return layer


MOVES = {
    "buffer": lambda layer, packed: layer.register_buffer("packed", packed),
    "tuple": lambda layer, packed: setattr(layer, "packed", (packed, None)),
    "triton": lambda layer, packed: setattr(layer, "weight", wrapped(packed)),
    "method": lambda layer, packed: setattr(layer.quant_method, "scales", wrapped(packed)),
}


@pytest.mark.parametrize("move", MOVES)
def test_weights_that_are_no_longer_parameters_show(move):
    first, same, other = (checksum(repacked(value, MOVES[move])) for value in (1, 1, 2))
    assert first == same != other


def test_weights_out_of_reach_have_no_checksum():
    layer = repacked(1, lambda layer, packed: setattr(layer, "kernel", lambda: packed))
    assert checksum(layer) is None


def test_kv_scales_show():
    def scaled(scale):
        layer, method = torch.nn.Module(), BaseKVCacheMethod(None)
        layer.kv_cache_dtype = "fp8"
        set_default_quant_scales(layer, True)
        method.create_weights(layer)
        record_metadata_for_reloading(layer)
        layer.k_scale.data.fill_(scale)
        layer.v_scale.data.fill_(scale)
        method.process_weights_after_loading(layer)
        return layer

    assert checksum(scaled(0.02)) == checksum(scaled(0.02)) != checksum(scaled(0.5))


def test_what_a_step_writes_does_not_show():
    layer = torch.nn.Linear(4, 4)
    layer.register_buffer("workspace", torch.zeros(4), persistent=False)
    layer.indices = torch.zeros(4)
    record_metadata_for_reloading(layer)
    before = checksum(layer)
    layer.workspace += 1
    layer.indices += 1
    assert before and checksum(layer) == before
