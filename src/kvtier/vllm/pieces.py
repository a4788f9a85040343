"""Turns vLLM's block tables into the pieces of a load or a store."""

from collections.abc import Iterator, Sequence

from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol import SKIP
from kvtier.protocol.geometry import Geometry

NULL_BLOCK = 0  # in a table, where a window has moved on
Tables = Sequence[Sequence[int]]


def to_load(
    geometry: Geometry, prefix_hashes: list[bytes], tables: Tables, start: int, end: int
) -> list[ChunkCopy]:
    """Fills every block that vLLM has allocated for the tokens from `start` to `end`."""
    pieces = []
    for chunk in range(start // geometry.chunk_tokens, -(-end // geometry.chunk_tokens)):
        for number, group in enumerate(geometry.groups):
            first = max(start, geometry.first_token(group, end)) // group.block_tokens
            places = geometry.blocks(group, chunk, end)
            if places.stop > first:
                blocks = [tables[number][place] if place >= first else SKIP for place in places]
                pieces.append(_piece(geometry, number, prefix_hashes, chunk, blocks))
    return pieces


def to_store(
    geometry: Geometry, prefix_hashes: list[bytes], tables: Tables, chunks: range
) -> Iterator[ChunkCopy]:
    """Whole chunks of attention groups. vLLM itself says where recurrent state is saved."""
    for chunk in chunks:
        yield from _present(
            geometry, prefix_hashes, tables, chunk, (chunk + 1) * geometry.chunk_tokens
        )


def tail(
    geometry: Geometry, prefix_hashes: list[bytes], tables: Tables, end: int
) -> Iterator[ChunkCopy]:
    for piece in _present(
        geometry, prefix_hashes, tables, len(prefix_hashes) - 1, end, recurrent_too=True
    ):
        piece.transient = True
        yield piece


def saved_state(
    geometry: Geometry, prefix_hashes: list[bytes], group: int, block: int
) -> ChunkCopy:
    """The recurrent state after the last of these links."""
    return _piece(geometry, group, prefix_hashes, len(prefix_hashes) - 1, [block])


def _present(
    geometry: Geometry,
    prefix_hashes: list[bytes],
    tables: Tables,
    chunk: int,
    end: int,
    recurrent_too: bool = False,
) -> Iterator[ChunkCopy]:
    """The chunk's piece of each group that still has all that a hit at `end` would need."""
    for number, group in enumerate(geometry.groups):
        if group.recurrent and not recurrent_too:
            continue
        first, table = geometry.first_token(group, end) // group.block_tokens, tables[number]
        places = geometry.blocks(group, chunk, end)
        if places.stop <= len(table):
            blocks = [table[place] if place >= first else SKIP for place in places]
            if NULL_BLOCK not in blocks:
                yield _piece(geometry, number, prefix_hashes, chunk, blocks)


def _piece(
    geometry: Geometry, group: int, prefix_hashes: list[bytes], chunk: int, blocks: list[int]
) -> ChunkCopy:
    padding = [SKIP] * (geometry.span(geometry.groups[group]) - len(blocks))
    return ChunkCopy(
        group, prefix_hashes[chunk], blocks + padding, prefix_hashes[chunk - 1] if chunk else None
    )
