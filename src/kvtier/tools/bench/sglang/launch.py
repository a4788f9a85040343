"""`sglang.launch_server` for a CPU.

A model whose config has a `step_seconds` is paced, and the hierarchical cache gets a CPU's copies.
"""

import multiprocessing
import runpy
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache.pool_host import mha
from sglang.srt.model_executor.model_runner import ModelRunner

_load_model = ModelRunner.load_model
_extend = TorchNativeAttnBackend.forward_extend


def _load_and_pace(runner: Any) -> None:
    _load_model(runner)
    config = runner.model_config.hf_config

    def forward(input_ids: torch.Tensor, positions: torch.Tensor, batch: Any, **_: Any) -> Any:
        end = time.perf_counter() + config.step_seconds + len(positions) / config.prefill_speed
        logits = torch.zeros(batch.batch_size, config.vocab_size)
        logits[:, 0] = 100  # always the first word, so an answer runs to its full length
        time.sleep(max(0.0, end - time.perf_counter()))
        return LogitsProcessorOutput(next_token_logits=logits)

    if hasattr(config, "step_seconds"):
        runner.model.forward = forward


def _attend(
    backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """To extend by one token, this backend attends for the whole prefix, which hides any load."""
    attend = TorchNativeAttnBackend.forward_decode if len(q) == batch.batch_size else _extend
    return attend(backend, q, k, v, layer, batch, *args, **kwargs)


def _runs(host: torch.Tensor, device: torch.Tensor, page: int) -> Iterator[tuple[slice, slice]]:
    """The pages on the host and the slots on the device that one copy can move."""
    breaks = ((host.diff() != 1) | (device.diff() != 1)).nonzero().flatten() + 1
    for start, stop in pairwise([0, *breaks.tolist(), len(host)]):
        there, here, count = int(host[start]), int(device[start]), stop - start
        yield slice(there // page, (there + count) // page), slice(here, here + count)


# In place of two of SGLang's kernels. On the host, K and V each are pages of layers of slots.


def _load_layer(
    src_ptrs: Sequence[torch.Tensor],
    dst_ptrs: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    for pages, slots in _runs(src_indices, dst_indices, page_size):
        for host, device in zip(src_ptrs, dst_ptrs, strict=True):
            torch.unflatten(device[slots], 0, (-1, page_size)).copy_(host[pages, layer_id])


def _store_layers(
    src_ptrs: Sequence[torch.Tensor],
    dst_ptrs: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    layers = [layer for host in dst_ptrs for layer in host.unbind(1)]
    for pages, slots in _runs(dst_indices, src_indices, page_size):
        for host, device in zip(layers, src_ptrs, strict=True):
            host[pages].copy_(torch.unflatten(device[slots], 0, (-1, page_size)))


ModelRunner.load_model = _load_and_pace
TorchNativeAttnBackend.forward_extend = _attend
mha.transfer_kv_per_layer_direct_pf_lf = _load_layer
mha.transfer_kv_all_layer_direct_lf_pf = _store_layers
# Page-locking takes a GPU.
mha.MHATokenToKVPoolHost.pin_memory = property(lambda _: False, lambda _, value: None)

if __name__ == "__main__":
    # SGLang spawns for CUDA's sake, and each process would then take 15 s over its imports.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
