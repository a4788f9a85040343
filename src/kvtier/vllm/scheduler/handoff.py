"""Prefill/decode hand-off: what travels from prefiller to decoder in `kv_transfer_params`."""

import os
import re
from typing import Any

from kvtier.engine.scheduler.state import Handoff, HandoffRole, RequestState, TailStatus
from kvtier.vllm import compat

_KEY = "kvtier_handoff"
_NAME = re.compile("[0-9a-f]{32}")


def is_decoder(request: Any) -> bool:
    return bool(compat.params_of(request).get("do_remote_prefill"))


def of_request(request: Any, end: int) -> Handoff:
    params = compat.params_of(request)
    if end < 1 or request.prompt_embeds is not None:
        return Handoff()
    if params.get("do_remote_decode"):
        return Handoff(HandoffRole.PREFILLER, os.urandom(16).hex(), end)
    name = params.get(_KEY)
    if is_decoder(request) and isinstance(name, str) and _NAME.fullmatch(name):
        return Handoff(HandoffRole.DECODER, name, end)
    return Handoff()


def params_for_decoder(state: RequestState) -> dict[str, Any]:
    name = state.handoff.name if state.store.tail is TailStatus.ORDERED else None
    return {"do_remote_prefill": True, "do_remote_decode": False, _KEY: name}
