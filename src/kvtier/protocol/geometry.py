"""How tokens, blocks and chunks line up in each KV group."""

import math
from typing import Annotated

from msgspec import Meta, Struct

# A later request may part from this one so many tokens before its end. See docs/models.md.
PROMPT_MARGIN = 256
OUTPUT_MARGIN = 32

_Tokens = Annotated[int, Meta(ge=1, le=1 << 24)]


class Group(Struct, frozen=True):
    """Layers that share a block table."""

    block_tokens: _Tokens
    window: _Tokens | None = None  # how many of the latest tokens are needed; None for all
    recurrent: bool = False  # a block holds the state after its last token; the window is 1
    tiled: bool = False  # the window does not slide, but starts anew at each multiple of its size
    rebuilt: bool = False  # the engine makes its blocks anew after a hit, so they are not stored
    trimmed: bool = False  # the engine keeps the window only behind a block that it stops at


class Geometry(Struct, frozen=True):
    groups: tuple[Group, ...]
    chunk_tokens: int

    @classmethod
    def fit(cls, groups: tuple[Group, ...], wanted_tokens: int) -> "Geometry":
        unit = math.lcm(*(group.block_tokens for group in groups))
        if any(group.recurrent or group.trimmed for group in groups):
            # The engine picks the block boundaries at which it has these. Each must end a chunk.
            return cls(groups, unit)
        return cls(groups, math.ceil(wanted_tokens / unit) * unit)

    @property
    def block_tokens(self) -> int:
        """The fewest tokens that fill whole blocks in every group."""
        return math.lcm(*(group.block_tokens for group in self.groups))

    @property
    def full_groups(self) -> list[int]:
        """Those that are stored at every chunk."""
        groups = enumerate(self.groups)
        return [number for number, group in groups if group.window is None and not group.rebuilt]

    @property
    def has_windows(self) -> bool:
        """Or recurrent state."""
        return any(group.window is not None for group in self.groups)

    @property
    def has_rebuilt(self) -> bool:
        return any(group.rebuilt for group in self.groups)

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
        if group.window is None:
            return 0
        return end - end % group.window if group.tiled else max(0, end - group.window)

    def first_chunk(self, group: Group, end: int) -> int:
        return self.first_token(group, end) // self.chunk_tokens

    def checkpoints(self, end: int, margin: int) -> range:
        """The hits, in chunks, of requests that part within `margin` tokens before `end`."""
        return range(max(0, end - margin) // self.chunk_tokens, end // self.chunk_tokens + 1)

    def window_at(self, group: Group, hit: int) -> range:
        """The chunks of this group that a hit of so many chunks needs."""
        return range(self.first_chunk(group, hit * self.chunk_tokens), hit)

    def first_window(self, hit: int) -> int:
        """The first position of which that hit needs any window."""
        windowed = (group for group in self.groups if group.window is not None)
        return min((self.window_at(group, hit).start for group in windowed), default=hit)
