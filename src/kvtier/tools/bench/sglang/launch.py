"""`sglang.launch_server` for a CPU.

A model whose config has a `step_seconds` is paced, and the hierarchical cache gets a CPU's copies.
"""

import multiprocessing
import runpy
import time
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.mem_cache.pool_host import mha
from sglang.srt.model_executor.model_runner import ModelRunner

_load_model = ModelRunner.load_model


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


def _copy_pages(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    """As SGLang's kernel of this name does on a GPU: one copy for each run of slots in a layer."""
    breaks = ((src_indices.diff() != 1) | (dst_indices.diff() != 1)).nonzero().flatten() + 1
    starts = [0, *breaks.tolist()]
    for start, stop in zip(starts, [*starts[1:], len(src_indices)], strict=True):
        source, target, count = int(src_indices[start]), int(dst_indices[start]), stop - start
        for sources, targets in zip(src_layers, dst_layers, strict=True):
            targets[target : target + count].copy_(sources[source : source + count])


ModelRunner.load_model = _load_and_pace
mha.transfer_kv_direct = _copy_pages
# Page-locking takes a GPU.
mha.MHATokenToKVPoolHost.pin_memory = property(lambda _: False, lambda _, value: None)

if __name__ == "__main__":
    # SGLang spawns for CUDA's sake, and each process would then take 15 s over its imports.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
