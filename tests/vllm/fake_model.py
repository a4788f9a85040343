"""A model whose KV is a function of the tokens, so that every step can check all that it reads."""

import functools
import zlib

import numpy as np
import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

VOCABULARY = 256
WINDOW = 300
NEWEST = hasattr(specs, "KVCacheLayerConfig")
LAYERS = {
    "full": ["full"] * 2,
    "mla": ["mla"] * 2,
    "sliding": ["sliding"] * 2,
    "hybrid": ["sliding", "full", "sliding", "full"],
    "recurrent": ["recurrent", "full", "recurrent", "full"],
    "chunked": ["chunked", "full"],
    "draft": ["full", "draft"],
}


def layer_config(kind, block_tokens, dtype):
    """What a worker tells the engine about a layer."""
    shape = {"block_size": block_tokens, "num_kv_heads": 2, "head_size": 4, "dtype": dtype}
    spec, manager, params = specs.AttentionSpec, "FullAttention", {}
    if kind == "mla":
        spec, shape = specs.MLAAttentionSpec, shape | {"num_kv_heads": 1, "max_tp_shards": 1}
    elif kind == "sliding":
        manager, params = "SlidingWindow", {"sliding_window": WINDOW}
    elif kind == "chunked":
        manager, params = "ChunkedLocalAttention", {"attention_chunk_size": 512}
    elif kind == "recurrent":
        page = specs.AttentionSpec(**shape).page_size_bytes
        spec, manager = specs.MambaSpec, "Mamba"
        params = {"enable_prefix_caching": True} if NEWEST else {"mamba_cache_mode": "align"}
        shape = {"block_size": block_tokens, "page_size_padded": page}
        shape |= {"shapes": ((50,),), "dtypes": (torch.float32,)}
    if NEWEST:
        return getattr(managers, f"{manager}Manager").layer_config(spec(**shape), **params)
    return (spec if kind == "mla" else getattr(specs, f"{manager}Spec"))(**shape, **params)


def states(seed, tokens):
    """For each position, a number that depends on the seed and all tokens up to it."""
    state, numbers = zlib.crc32(seed), []
    for token in tokens:
        numbers.append(state := zlib.crc32(bytes([token]), state))
    return np.array(numbers, np.int64)


def next_token(seed, tokens):
    return zlib.crc32(seed + bytes(tokens)) % VOCABULARY


class Layer:
    def __init__(self, name, kind, view, block_tokens, rank):
        self.name, self.kind, self.block_tokens = name, kind, block_tokens
        self.view = view.view(torch.uint8).numpy()  # block, head, token, byte
        self.salt = zlib.crc32(f"{name} {0 if kind == 'mla' else rank}".encode())

    def run(self, table, state, start):
        """Write positions from `start` on, and say whether the earlier ones were right.

        `state` reaches one token past the last position, which a draft layer looks at.
        """
        state = state[1:] if self.kind == "draft" else state[:-1]
        first = {"sliding": start - WINDOW + 1, "recurrent": start - 1}.get(self.kind, 0)
        read = np.arange(max(0, first), start)
        written = np.arange(len(state) - 1 if self.kind == "recurrent" else start, len(state))
        right = np.array_equal(self.view[self._at(table, read)], self._bytes(state[read]))
        self.view[self._at(table, written)] = self._bytes(state[written])
        return right

    def _at(self, table, positions):
        blocks, tokens = np.divmod(positions, self.block_tokens)
        return np.array(table)[blocks], slice(None), tokens * (self.kind != "recurrent")

    def _bytes(self, state):
        mixed = (state[:, None, None] ^ self.salt) * self._odd_numbers
        return (mixed >> 20).astype(np.uint8)

    @functools.cached_property
    def _odd_numbers(self):
        heads, size = self.view.shape[1], self.view.shape[3]
        return (2 * np.arange(heads * size) + 100_003).reshape(heads, size)
