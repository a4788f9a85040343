"""How tokens, blocks and chunks line up in each KV group."""

import math
from typing import Annotated

from msgspec import Meta, Struct

_Tokens = Annotated[int, Meta(ge=1, le=1 << 24)]


class Group(Struct, frozen=True):
    """Layers that share a block table."""

    block_tokens: _Tokens
    window: _Tokens | None = None  # how many of the latest tokens are needed; None for all
    recurrent: bool = False  # a block holds the state after its last token; the window is 1


class Geometry(Struct, frozen=True):
    groups: tuple[Group, ...]
    chunk_tokens: int

    @classmethod
    def fit(cls, groups: tuple[Group, ...], wanted_tokens: int) -> "Geometry":
        unit = math.lcm(*(group.block_tokens for group in groups))
        if any(group.recurrent for group in groups):
            # vLLM picks the block boundaries at which it saves state. Each must end a chunk.
            return cls(groups, unit)
        return cls(groups, math.ceil(wanted_tokens / unit) * unit)

    @property
    def all_full_attention(self) -> bool:
        return all(group.window is None for group in self.groups)

    def span(self, group: Group) -> int:
        """Blocks in a stored chunk: all of them, or as many as a window can touch."""
        whole = self.chunk_tokens // group.block_tokens
        if group.window is None:
            return whole
        return min(whole, math.ceil((group.window - 1) / group.block_tokens) + 1)

    def blocks(self, group: Group, chunk: int, end: int) -> range:
        """The positions in the block table that a chunk holds, in a prefix of `end` tokens."""
        start = chunk * self.chunk_tokens
        stop = math.ceil(min(end, start + self.chunk_tokens) / group.block_tokens)
        return range(max(start // group.block_tokens, stop - self.span(group)), stop)

    def first_token(self, group: Group, end: int) -> int:
        """The first token that this group needs to go on after `end` tokens."""
        return 0 if group.window is None else max(0, end - group.window)

    def first_chunk(self, group: Group, end: int) -> int:
        return self.first_token(group, end) // self.chunk_tokens
