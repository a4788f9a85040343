"""Picks the device for a worker's KV, and hands it vLLM's compiled calls."""

import functools
from collections.abc import Iterable

import torch

from kvtier.device.base import Device
from kvtier.device.cpu import Cpu
from kvtier.device.cuda import Calls, Cuda, QueueCopies
from kvtier.device.layout import Pages
from kvtier.errors import UserError

_KERNEL_WORD_BYTES = 8
_KERNEL_STEP_BYTES = 8192


def device_for(device: torch.device, pages: Iterable[Pages]) -> Device:
    if device.type == "cpu":
        return Cpu()
    if device.type != "cuda":
        raise UserError(f"kvtier copies KV on CUDA and CPU devices, not on {device.type}")
    from vllm import _custom_ops
    from vllm.v1.kv_offload.cpu.host_register import host_register, host_unregister

    calls = Calls(
        _custom_ops.swap_blocks_batch, _kernel(list(pages)), host_register, host_unregister
    )
    return Cuda(torch.cuda.current_device() if device.index is None else device.index, calls)


def _kernel(pages: list[Pages]) -> QueueCopies | None:
    """vLLM's Triton copy, under the conditions on which vLLM itself uses it."""
    from vllm.platforms import current_platform
    from vllm.triton_utils import HAS_TRITON
    from vllm.v1.kv_offload.cpu import swap_blocks_triton

    largest = max((each.size for each in pages), default=0)
    aligned = not any(number % _KERNEL_WORD_BYTES for each in pages for number in each)
    small = 0 < largest < swap_blocks_triton.THRESHOLD_BYTES
    if not (HAS_TRITON and current_platform.is_cuda() and aligned and small):
        return None
    step = min(1 << (largest - 1).bit_length(), _KERNEL_STEP_BYTES)
    return functools.partial(swap_blocks_triton.swap_blocks_batch, bytes_per_chunk=step)
