"""Prefill/decode hand-off: what travels from prefiller to decoder in `kv_transfer_params`."""

import os
import re
from typing import Any, NamedTuple

_KEY = "kvtier_handoff"
_NAME = re.compile("[0-9a-f]{32}")


class Handoff(NamedTuple):
    offers: str = ""
    awaits: str = ""
    end: int = 0  # how many tokens it covers
    foreign: bool = False  # another connector brings this request's KV


def of_request(request: Any, alone: bool, left_to_decoder: int) -> Handoff:
    params = request.kv_transfer_params or {}
    if not alone:
        return Handoff(foreign=bool(params.get("do_remote_prefill")))
    end, name = request.num_prompt_tokens - left_to_decoder, params.get(_KEY)
    if end < 1 or request.prompt_embeds is not None:
        return Handoff()
    if params.get("do_remote_decode"):
        return Handoff(offers=os.urandom(16).hex(), end=end)
    if params.get("do_remote_prefill") and isinstance(name, str) and _NAME.fullmatch(name):
        return Handoff(awaits=name, end=end)
    return Handoff()


def params_for_decoder(handoff: Handoff, stored: bool) -> dict[str, Any]:
    name = handoff.offers if stored else None
    return {"do_remote_prefill": True, "do_remote_decode": False, _KEY: name}
