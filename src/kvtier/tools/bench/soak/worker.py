"""The paced worker, writing KV that depends on tenant and tokens, and checking all it is given."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.model_executor.models.utils import extract_layer_index

from kvtier.tools.bench.paced import BLOCK_TOKENS, LAYER_BYTES
from kvtier.tools.bench.paced_worker import PacedWorker
from kvtier.tools.bench.soak.verdicts import TENANT_FIELD, Verdict, append_verdict
from kvtier.tools.bench.text import WORDS

Words = NDArray[np.int64]
_WORDS_PER_TOKEN = LAYER_BYTES // 8
_ODD = 0x1E3779B97F4A7C15


class _Layer(NamedTuple):
    number: int
    group: int
    window: int | None
    kv: Words  # by block, token and word


class _Sequence:
    """Where a request's KV is, and what it has to be."""

    def __init__(self, request: Any) -> None:
        self.tenant = (request.sampling_params.extra_args or {}).get(TENANT_FIELD, 0)
        self.computed = request.num_computed_tokens
        self._tables = [np.array(table) for table in request.block_ids]
        tokens = np.array([*request.prompt_token_ids, *request.output_token_ids])
        mixed = (tokens + 256 * np.arange(1, len(tokens) + 1) + (self.tenant << 40)) * _ODD
        # For each position, a number that depends on the tenant and on all tokens up to it.
        self._states = np.cumsum((mixed ^ (mixed >> 29)) * _ODD)

    def place(self, layer: _Layer, start: int, end: int) -> tuple[Words, Words]:
        blocks, offsets = np.divmod(np.arange(start, end), BLOCK_TOKENS)
        return self._tables[layer.group][blocks], offsets

    def expected(self, layer: _Layer, start: int, end: int) -> Words:
        words = layer.number * _WORDS_PER_TOKEN + np.arange(_WORDS_PER_TOKEN)
        kv: Words = self._states[start:end, None] + words * _ODD
        return kv


class VerifyingWorker(PacedWorker):
    step: Any = None

    def execute_model(self, scheduler_output: Any) -> Any:
        self.step = scheduler_output
        return super().execute_model(scheduler_output)

    def compute(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None:
        if self.step is None:
            return  # warming up
        layers = self._layers()
        starting = {request.req_id for request in self.step.scheduled_new_reqs}
        starting |= self.step.scheduled_cached_reqs.resumed_req_ids
        hits = {}
        for name, count in self.step.num_scheduled_tokens.items():
            sequence = _Sequence(self.model_runner.requests[name])
            for layer in layers:
                span = layer, sequence.computed, sequence.computed + count
                layer.kv[sequence.place(*span)] = sequence.expected(*span)
            if name in starting and sequence.computed:
                hits[name] = sequence
        # After all writes: vLLM lets a request hit blocks that the same step computes.
        for name, sequence in hits.items():
            append_verdict(Path(self.model_config.model), _verify(name, sequence, layers))

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Any word, so that the samples of one prompt part ways."""
        logits = super().compute_logits(hidden)
        logits[:, : len(WORDS)] = logits[:, :1].clone()
        return logits

    def _layers(self) -> list[_Layer]:
        layers = []
        for group, members in enumerate(self.model_runner.kv_cache_config.kv_cache_groups):
            window = members.kv_cache_spec.sliding_window
            for number in map(extract_layer_index, members.layer_names):
                words = self.model_runner.kv_caches[number].view(torch.int64)
                kv = words.view(-1, BLOCK_TOKENS, _WORDS_PER_TOKEN).numpy()
                layers.append(_Layer(number, group, window, kv))
        return layers


def _verify(name: str, sequence: _Sequence, layers: list[_Layer]) -> Verdict:
    """Checks all that attention reads for the first token after the hit."""
    end = sequence.computed
    verdict = Verdict(sequence.tenant, end)
    for layer in layers:
        start = max(0, end + 1 - layer.window) if layer.window else 0  # a window includes its query
        expected = sequence.expected(layer, start, end)
        wrong = layer.kv[sequence.place(layer, start, end)] != expected
        if layer.window:
            verdict.window_bytes += expected.nbytes
        else:
            verdict.full_bytes += expected.nbytes
        if wrong.any():
            verdict.wrong_words += int(wrong.sum())
            tokens = start + np.flatnonzero(wrong.any(axis=1))
            where = f"layer {layer.number}, tokens {tokens[0]} to {tokens[-1]} of {end}"
            print(f"Wrong KV for {name}: {where}", file=sys.stderr)
    return verdict
