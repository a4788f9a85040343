"""How a turn ended, from vLLM's status."""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

from kvtier.engine.scheduler.stops import markers_in, stop_of
from kvtier.protocol import Stop


class Stops:
    def __init__(self, model_config: Any) -> None:
        tokenizer = cached_tokenizer_from_config(model_config)
        self._markers = markers_in(tokenizer.get_vocab() if tokenizer else {})

    def of(self, request: Any) -> Stop:
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return "max_tokens"
        if request.status != RequestStatus.FINISHED_STOPPED:
            return "abort"
        return stop_of(request.output_token_ids[:], self._markers)
