"""A small transformer in plain torch, with random weights and paged KV."""

import math

import torch
from torch.nn import functional

from kvtier.tools.bench.gpu.rig import BLOCK_TOKENS

_HEAD_SIZE = 64
VOCABULARY = 1024


class Transformer:
    """`kv` has one tensor for each layer, indexed by block, token, K or V, head and value."""

    def __init__(self, place: torch.device, layers: int, width: int, blocks: int) -> None:
        dtype = torch.float32 if place.type == "cpu" else torch.bfloat16
        random = torch.Generator(place).manual_seed(0)

        def matrix(rows: int, columns: int) -> torch.Tensor:
            values = torch.randn(rows, columns, generator=random, device=place)
            return values.div(math.sqrt(rows)).to(dtype)

        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self._weights = [[matrix(*shape) for shape in shapes] for _ in range(layers)]
        self._words = matrix(VOCABULARY, width)
        self._positions = matrix(blocks * BLOCK_TOKENS, width)
        self._head = matrix(width, VOCABULARY)
        shape = (blocks, BLOCK_TOKENS, 2, width // _HEAD_SIZE, _HEAD_SIZE)
        self.kv = [torch.zeros(shape, dtype=dtype, device=place) for _ in range(layers)]

    def logits(self, tokens: torch.Tensor, table: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Of `tokens`, which follow the `start` whose KV is in the blocks of `table`."""
        end = start + len(tokens)
        positions = torch.arange(end, device=tokens.device)
        slots = table[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        visible = positions[None, :] <= positions[start:, None]
        state = self._words[tokens] + self._positions[start:end]
        for (to_qkv, from_heads, up, down), layer in zip(self._weights, self.kv, strict=True):
            by_token = layer.flatten(0, 1)
            qkv = (_normal(state) @ to_qkv).view(len(tokens), 3, -1, _HEAD_SIZE)
            by_token[slots[start:]] = qkv[:, 1:]
            keys, values = by_token[slots].permute(1, 2, 0, 3).unsqueeze(1)
            queries = qkv[:, 0].transpose(0, 1).unsqueeze(0)
            heads = functional.scaled_dot_product_attention(queries, keys, values, visible)
            state = state + heads[0].transpose(0, 1).flatten(1) @ from_heads
            state = state + functional.gelu(_normal(state) @ up) @ down
        return _normal(state) @ self._head


def _normal(state: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(state, state.shape[-1:])
