"""The parent of forked SGLang engines, in SGLang's environment.

Each of an engine's three processes would otherwise take 15 s over its imports.
"""

# ruff: noqa: E402
import gc
import multiprocessing
import os

gc.disable()

import torch
from sglang.srt.entrypoints import http_server  # noqa: F401
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
from sglang.srt.models.registry import ModelRegistry  # noqa: F401

from kvtier.engine.copiers import streaming  # noqa: F401 (numba compiles it)
from tests.support.forking import fork_for_each_order

gc.freeze()
gc.enable()

# SGLang's other ways to compute MLA need kernels that a CPU lacks.
handlers.AttentionBackendRegistry.register(
    "torch_native", lambda *_: handlers.AttnForwardMethod.MLA
)


def reading_windows(attend):
    """This backend writes a window's KV to the window's slots, but reads the full layers' slots."""

    def translated(backend, query, output, keys, values, slots, *args, **kwargs):
        if kwargs["sliding_window_size"] and backend.use_sliding_window_kv_pool:
            slots = backend.token_to_kv_pool.full_to_swa_index_mapping[slots.long()]
        return attend(backend, query, output, keys, values, slots, *args, **kwargs)

    return translated


for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
    setattr(TorchNativeAttnBackend, name, reading_windows(getattr(TorchNativeAttnBackend, name)))

_admit = Scheduler._get_new_batch_prefill_raw


def admit_unless_gated(scheduler, *args, running_batch, **kwargs):
    if os.path.exists(os.environ["GATE_FILE"]):
        return None, running_batch
    return _admit(scheduler, *args, running_batch=running_batch, **kwargs)


def without_pinning(make):
    """LoRA asks for page-locked tensors, which take a GPU."""
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


Scheduler._get_new_batch_prefill_raw = admit_unless_gated
torch.tensor, torch.zeros = without_pinning(torch.tensor), without_pinning(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor
_set_start_method = multiprocessing.set_start_method
multiprocessing.set_start_method = lambda _, force: _set_start_method("fork", force)


fork_for_each_order()
