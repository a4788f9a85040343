"""The paced worker, writing KV that depends on the tokens and checking all that it is given."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.tools.bench.paced import BLOCK_TOKENS, LAYER_BYTES
from kvtier.tools.bench.paced_worker import PacedWorker
from kvtier.tools.bench.soak.run import VERDICTS

_WORDS = np.arange(LAYER_BYTES // 8)
_ODD = 0x1E3779B97F4A7C15


class VerifyingWorker(PacedWorker):
    def execute_model(self, scheduler_output: Any) -> Any:
        self.step = scheduler_output
        return super().execute_model(scheduler_output)

    def compute(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None:
        step = getattr(self, "step", None)
        if step is None:
            return  # warming up
        layers = [
            layer.view(torch.int64).view(-1, BLOCK_TOKENS, len(_WORDS)).numpy()
            for layer in self.model_runner.kv_caches
        ]
        starting = {request.req_id for request in step.scheduled_new_reqs}
        starting |= step.scheduled_cached_reqs.resumed_req_ids
        checks = []
        for name, count in step.num_scheduled_tokens.items():
            request = self.model_runner.requests[name]
            start, table = request.num_computed_tokens, np.array(request.block_ids[0])
            states = _states([*request.prompt_token_ids, *request.output_token_ids])
            for layer, place, kv in _kv(layers, table, states, start, start + count):
                layer[place] = kv
            if name in starting and start:
                checks.append((start, _kv(layers, table, states, 0, start)))
        # After all writes: vLLM lets a request hit blocks that the same step computes.
        for tokens, expected in checks:
            wrong = sum(int((layer[place] != kv).sum()) for layer, place, kv in expected)
            with Path(self.model_config.model, VERDICTS).open("a") as verdicts:
                print(tokens, wrong, file=verdicts)


def _states(tokens: list[int]) -> NDArray[np.int64]:
    """For each position, a number that depends on all tokens up to it."""
    mixed = (np.array(tokens) + 256 * np.arange(1, len(tokens) + 1)) * _ODD
    states: NDArray[np.int64] = np.cumsum((mixed ^ (mixed >> 29)) * _ODD)
    return states


def _kv(layers: list[Any], table: Any, states: Any, start: int, end: int) -> Any:
    blocks, offsets = np.divmod(np.arange(start, end), BLOCK_TOKENS)
    for number, layer in enumerate(layers):
        kv = states[start:end, None] + (number * len(_WORDS) + _WORDS) * _ODD
        yield layer, (table[blocks], offsets), kv
