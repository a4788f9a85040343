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
LOCAL_CHUNK = 512
RING = 8
LAYERS = {
    "full": ["full"] * 2,
    "mla": ["mla"] * 2,
    "sliding": ["sliding"] * 2,
    "hybrid": ["sliding", "full", "sliding", "full"],
    "recurrent": ["recurrent", "full", "recurrent", "full"],
    "chunked": ["chunked", "full"],
    "draft": ["full", "draft"],
    "dflash": ["full", "dflash"],
    "ring": ["mla", "ring"],
    "recurrent ring": ["recurrent", "mla", "ring"],
    "replayed": ["mla", "replayed", "ring"],
    "gemma 3": (["gemma window"] * 5 + ["full"]) * 10 + ["gemma window"] * 2,
    "gpt-oss": ["gpt-oss window", "full"] * 18,
}
_PIECE = 256
_WINDOWS = {"gemma window": 1024, "gpt-oss window": 128, "replayed": 128}


def layer_config(kind, block_tokens, dtype):
    """What a worker tells the engine about a layer. `kind` may be a function that gives that."""
    if callable(kind):
        return kind()
    shape = {"block_size": block_tokens, "num_kv_heads": 2, "head_size": 4, "dtype": dtype}
    latent = shape | {"num_kv_heads": 1, "max_tp_shards": 1}
    spec, manager, params = specs.AttentionSpec, "FullAttention", {}
    if kind == "mla":
        spec, shape = specs.MLAAttentionSpec, latent
    elif kind in ("sliding", "dflash", *_WINDOWS):
        manager, params = "SlidingWindow", {"sliding_window": _WINDOWS.get(kind, WINDOW)}
        if kind == "dflash" and NEWEST:
            manager = "DFlashSlidingWindow"
            params |= {"num_speculative_tokens": 2, "num_lookahead_tokens": 3}
        if kind == "replayed":
            params["bounded_replay"] = True
            spec, shape = specs.MLAAttentionSpec if NEWEST else specs.SlidingWindowMLASpec, latent
    elif kind == "chunked":
        manager, params = "ChunkedLocalAttention", {"attention_chunk_size": LOCAL_CHUNK}
    elif kind == "ring":
        manager, shape = "CircularBuffer", latent | {"block_size": RING, "head_size_v": 0}
    elif kind == "recurrent":
        page = specs.AttentionSpec(**shape).page_size_bytes
        spec, manager = specs.MambaSpec, "Mamba"
        params = {"enable_prefix_caching": True} if NEWEST else {"mamba_cache_mode": "align"}
        shape = {"block_size": block_tokens, "page_size_padded": page}
        shape |= {"shapes": ((50,),), "dtypes": (torch.float32,)}
    if NEWEST:
        return getattr(managers, f"{manager}Manager").layer_config(spec(**shape), **params)
    if kind not in ("mla", "replayed"):
        spec = getattr(specs, f"{manager}Spec")
    return spec(**shape, **params)


def _kind_of(config, params):
    """Of a layer that one of vLLM's models has described."""
    name = (config.manager_config.manager_cls if NEWEST else type(config)).__name__
    if name.startswith("CircularBuffer"):
        return "ring"
    if name.startswith("DFlash"):
        return "dflash"
    return "replayed" if getattr(params, "bounded_replay", False) else "attention"


def states(seed, tokens):
    """For each position, a number that depends on the seed and all tokens up to it."""
    data, pieces = bytes(tokens), [np.array([zlib.crc32(seed)], np.int64)]
    for start in range(0, len(data), _PIECE):
        pieces.append(_states_after(int(pieces[-1][-1]), data[start : start + _PIECE]))
    return np.concatenate(pieces)[1:]


@functools.lru_cache(4096)  # each step asks again for the whole prefix
def _states_after(state, tokens):
    return np.array([state := zlib.crc32(bytes([token]), state) for token in tokens], np.int64)


def next_token(seed, tokens):
    return zlib.crc32(seed + bytes(tokens)) % VOCABULARY


class Layer:
    """It reads what its kind of attention would, by its own config and not by kvtier's idea."""

    def __init__(self, name, kind, config, spec, view, rank, context_ranks):
        params = config.manager_config.params if NEWEST else config
        self.name, self.block_tokens = name, spec.block_size
        self.kind = _kind_of(config, params) if callable(kind) else kind
        self.window = getattr(params, "sliding_window", None)
        self.compression = max(1, spec.tokens_per_state)
        self.ranks = context_ranks if spec.dcp_sharded else 1  # which take tokens in turn
        self.turn = rank % self.ranks
        self.view = view.view(torch.uint8).numpy()  # block, head, token, byte
        is_replicated = getattr(spec, "max_tp_shards", None) == 1
        self.salt = zlib.crc32(f"{name} {0 if is_replicated else rank}".encode())

    def run(self, table, state, start, replay_start, is_last, reads=True):
        """Write positions from `start` on, and say whether the earlier ones were right.

        `state` reaches one token past the last position, which a draft layer looks at.
        """
        state = state[1:] if self.kind == "draft" else state[:-1]
        end, table = len(state), np.array(table)
        first = self._first(start, end, replay_start, is_last) if reads else start
        read = self._ours(max(0, first), start)
        latest = {"recurrent": 1, "ring": self.block_tokens}.get(self.kind, end)
        written = self._ours(max(start, end - latest), end)
        if self.kind == "dflash":
            written = written[self._at(table, written)[0] != 0]
        right = not reads or np.array_equal(
            self.view[self._at(table, read)], self._bytes(state[read])
        )
        self.view[self._at(table, written)] = self._bytes(state[written])
        return right

    def _first(self, start, end, replay_start, is_last):
        if self.kind == "recurrent":
            return start - 1
        if self.kind == "ring":  # the tokens that are yet to be compressed into one state
            return start - start % 4
        if self.kind == "chunked":
            return start - start % LOCAL_CHUNK
        if self.kind == "dflash":  # it drafts only past the last token
            return end - self.window + 1 if is_last else start
        if self.kind == "replayed":
            return max(replay_start, start - self.window + 1)
        return start - self.window + 1 if self.window else 0

    def _ours(self, start, stop):
        positions = np.arange(start, stop)
        ends_a_state = (positions + 1) % self.compression == 0
        return positions[ends_a_state & (positions % self.ranks == self.turn)]

    def _at(self, table, positions):
        blocks, tokens = np.divmod(positions // self.ranks, self.block_tokens)
        blocks, tokens = blocks * (self.kind != "ring"), tokens * (self.kind != "recurrent")
        return table[blocks], slice(None), tokens // self.compression

    def _bytes(self, state):
        salted = (state[:, None, None] ^ self.salt).astype(np.uint32)
        if self.view.shape[3] > 256:  # a real model's rows, in far less time
            return (salted * self._odd_words).view(np.uint8)
        return (salted * self._odd_numbers >> 20).astype(np.uint8)

    @functools.cached_property
    def _odd_numbers(self):
        heads, size = self.view.shape[1], self.view.shape[3]
        return (2 * np.arange(heads * size, dtype=np.uint32) + 100_003).reshape(heads, size)

    @functools.cached_property
    def _odd_words(self):
        return self._odd_numbers[:, ::4].copy()
