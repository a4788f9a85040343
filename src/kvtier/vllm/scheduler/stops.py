"""How a turn ended. vLLM parses tool calls only in its front end, so here their markers tell."""

import re
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

from kvtier.protocol import Stop

# Such as <tool_call>, [TOOL_CALLS] and <start_function_call>, and those of gpt-oss and Llama.
_MARKER = re.compile(r"[<\[].*(tool|function).?call.*[>\]]|<\|(call|eom_id|python_tag)\|>", re.I)


class Stops:
    def __init__(self, model_config: Any) -> None:
        tokenizer = cached_tokenizer_from_config(model_config)
        self._markers = markers_in(tokenizer.get_vocab() if tokenizer else {})

    def of(self, request: Any) -> Stop:
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return "max_tokens"
        if request.status != RequestStatus.FINISHED_STOPPED:
            return "abort"
        if not self._markers:
            return ""
        return "end_turn" if self._markers.isdisjoint(request.output_token_ids[:]) else "tool_use"


def markers_in(vocabulary: dict[str, int]) -> set[int]:
    return {token for text, token in vocabulary.items() if _MARKER.fullmatch(text)}
