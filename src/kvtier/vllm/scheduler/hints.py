"""Where a vLLM request has its caller's hints, and what goes back to the caller."""

import sys
from typing import Any

from kvtier.engine.scheduler.hints import Hints
from kvtier.vllm import compat


def hints_of(request: Any) -> Hints:
    hints = Hints()
    hints.read_params(compat.params_of(request))
    hints.read_envelope(request.kv_hints)
    if request.sampling_params is not None:  # P/D routers replace kv_transfer_params
        hints.read_flat(request.sampling_params.extra_args or {})
    return hints


def params_for_caller(hints: Hints, request: Any) -> dict[str, Any]:
    """A prefiller's go on to its decoder, which must keep to the same opt-out."""
    params: dict[str, Any] = {"kvtier_errors": hints.problems} if hints.problems else {}
    if hints.store_tokens < sys.maxsize and compat.params_of(request).get("do_remote_decode"):
        params["max_offload_tokens"] = hints.store_tokens
    return params
