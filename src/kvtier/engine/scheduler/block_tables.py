"""Turns an engine's block tables into the `ChunkCopy`s of a load or a store."""

import math
from collections.abc import Iterable

from kvtier.engine.scheduler.interfaces import BlockTables
from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol import SKIP
from kvtier.protocol.geometry import Geometry, Group

NULL_BLOCK = 0  # in a table, for tokens that the group will not read
SavedState = tuple[int, int, int]  # a group, its block with recurrent state, and after which token


def to_load(
    geometry: Geometry, prefix_hashes: list[bytes], tables: BlockTables, start: int, end: int
) -> list[ChunkCopy]:
    """Fills every block that the engine has allocated for the tokens from `start` to `end`."""
    chunks = []
    for position in range(start // geometry.chunk_tokens, math.ceil(end / geometry.chunk_tokens)):
        for number, group in _stored(geometry):
            first = max(start, geometry.first_token(group, end)) // group.block_tokens
            places = geometry.blocks(group, position, end)
            if places.stop > first:
                blocks = [tables[number][place] if place >= first else SKIP for place in places]
                blocks = [SKIP if block == NULL_BLOCK else block for block in blocks]
                chunks.append(_chunk(geometry, number, prefix_hashes, position, blocks))
    return chunks


def to_store(
    geometry: Geometry,
    prefix_hashes: list[bytes],
    tables: BlockTables,
    places: Iterable[tuple[int, int]],
) -> list[ChunkCopy]:
    """The whole chunks of these positions and attention groups, where the device has them."""
    chunks = []
    for position, number in places:
        end = (position + 1) * geometry.chunk_tokens
        blocks = _blocks_for_hit(geometry, number, tables, position, end)
        if blocks is not None:
            chunks.append(_chunk(geometry, number, prefix_hashes, position, blocks))
    return chunks


def saved_state(
    geometry: Geometry, prefix_hashes: list[bytes], group: int, block: int, count: int
) -> ChunkCopy:
    """Recurrent state after so many chunks. Only the engine can say which block has it."""
    return _chunk(geometry, group, prefix_hashes, count - 1, [block])


def tail(
    geometry: Geometry, prefix_hashes: list[bytes], tables: BlockTables, end: int
) -> list[ChunkCopy]:
    """The last chunk of a hand-off of `end` tokens, in every group."""
    chunks = []
    position = len(prefix_hashes) - 1
    for number, _ in _stored(geometry):
        blocks = _blocks_for_hit(geometry, number, tables, position, end)
        if blocks is not None:
            chunk = _chunk(geometry, number, prefix_hashes, position, blocks)
            chunk.transient = True
            chunks.append(chunk)
    return chunks


def _stored(geometry: Geometry) -> list[tuple[int, Group]]:
    return [(number, group) for number, group in enumerate(geometry.groups) if not group.rebuilt]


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
