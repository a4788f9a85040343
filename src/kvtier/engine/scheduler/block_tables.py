"""Turns an engine's block tables into the `ChunkCopy`s of a load or a store."""

import math
from collections.abc import Iterable

from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol import SKIP
from kvtier.protocol.geometry import Geometry

NULL_BLOCK = 0  # in a table, where a window has moved on
SavedState = tuple[int, int, int]  # a group, its block with recurrent state, and after which token


def to_load(
    geometry: Geometry, prefix_hashes: list[bytes], tables: BlockTables, start: int, end: int
) -> list[ChunkCopy]:
    """Fills every block that the engine has allocated for the tokens from `start` to `end`."""
    chunks = []
    for position in range(start // geometry.chunk_tokens, math.ceil(end / geometry.chunk_tokens)):
        for number, group in enumerate(geometry.groups):
            first = max(start, geometry.first_token(group, end)) // group.block_tokens
            places = geometry.blocks(group, position, end)
            if places.stop > first:
                blocks = [tables[number][place] if place >= first else SKIP for place in places]
                chunks.append(_chunk(geometry, number, prefix_hashes, position, blocks))
    return chunks


def to_store(
    geometry: Geometry, prefix_hashes: list[bytes], tables: BlockTables, positions: Iterable[int]
) -> list[ChunkCopy]:
    """Whole chunks of attention groups. The engine itself says where recurrent state is saved."""
    chunks = []
    for position in positions:
        end = (position + 1) * geometry.chunk_tokens
        for number, group in enumerate(geometry.groups):
            if group.recurrent:
                continue
            blocks = _blocks_for_hit(geometry, number, tables, position, end)
            if blocks is not None:
                chunks.append(_chunk(geometry, number, prefix_hashes, position, blocks))
    return chunks


def saved_states(
    geometry: Geometry, prefix_hashes: list[bytes], saved: Iterable[SavedState]
) -> list[ChunkCopy]:
    """Those that end a chunk whose prefix hash is known."""
    chunks = []
    for group, block, end in saved:
        count, rest = divmod(end, geometry.chunk_tokens)
        if rest == 0 and 0 < count <= len(prefix_hashes):
            chunks.append(_chunk(geometry, group, prefix_hashes, count - 1, [block]))
    return chunks


def tail(
    geometry: Geometry, prefix_hashes: list[bytes], tables: BlockTables, end: int
) -> list[ChunkCopy]:
    """The last chunk of a hand-off of `end` tokens, in every group."""
    chunks = []
    position = len(prefix_hashes) - 1
    for number in range(len(geometry.groups)):
        blocks = _blocks_for_hit(geometry, number, tables, position, end)
        if blocks is not None:
            chunk = _chunk(geometry, number, prefix_hashes, position, blocks)
            chunk.transient = True
            chunks.append(chunk)
    return chunks


def _blocks_for_hit(
    geometry: Geometry, number: int, tables: BlockTables, position: int, end: int
) -> list[int] | None:
    """A group's blocks in this chunk. None if it lacks one that a hit at `end` would need."""
    group, table = geometry.groups[number], tables[number]
    first = geometry.first_token(group, end) // group.block_tokens
    places = geometry.blocks(group, position, end)
    if places.stop > len(table):
        return None
    blocks = [table[place] if place >= first else SKIP for place in places]
    return None if NULL_BLOCK in blocks else blocks


def _chunk(
    geometry: Geometry, group: int, prefix_hashes: list[bytes], position: int, blocks: list[int]
) -> ChunkCopy:
    padding = [SKIP] * (geometry.span(geometry.groups[group]) - len(blocks))
    parent = prefix_hashes[position - 1] if position else None
    return ChunkCopy(group, prefix_hashes[position], blocks + padding, parent)
