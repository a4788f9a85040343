"""Finds the entries that a transfer's keys name."""

from kvtier.core.eviction.base import Visit
from kvtier.core.index.entry import Entry
from kvtier.core.index.index import Index
from kvtier.core.index.shards import ShardSet
from kvtier.core.index.tenants import Tenant
from kvtier.core.requests.match import Steps
from kvtier.core.requests.shape import Shape
from kvtier.protocol import ChunkKey, ProtocolError, WorkerHello


def shards_of(
    keys: list[ChunkKey], worker: WorkerHello, shape: Shape | None, largest: int
) -> list[ShardSet] | None:
    """Each key's shard. None if the engine is not whole, or a chunk would not fit its slot."""
    groups = worker.groups
    if any(key.group >= len(groups) or not groups[key.group].block_bytes for key in keys):
        raise ProtocolError("a chunk of a group that this worker does not have")
    if shape is None:
        return None
    found = []
    for key in keys:
        size = key.blocks * groups[key.group].block_bytes
        shard = shape.single(groups[key.group].id)
        if shard is None or shard.size != size or size > largest:
            return None
        found.append(shard)
    return found


def steps_of(
    keys: list[ChunkKey],
    shards: list[ShardSet],
    shape: Shape,
    index: Index,
    visit: Visit,
    tenant: Tenant,
) -> tuple[Steps, list[Entry]]:
    """The chunks, and the other positions that they follow on. The caller holds both."""
    steps, parents = Steps([], []), []
    position = None
    for key, shard in zip(keys, shards, strict=True):
        if position is None or position.prefix_hash != key.prefix_hash:
            parent = position
            if key.parent is None:
                parent = None
            elif parent is None or parent.prefix_hash != key.parent:
                parent = index.entry(key.parent, None, shape.table, visit)
                parents.append(parent)
            position = index.entry(key.prefix_hash, parent, shape.table, visit)
        entry = shape.windows_of(position) if shard.windowed else position
        if visit.time > entry.visit.time:
            entry.visit = visit
        steps.entries.append(entry)
        steps.masks.append(shard[entry.table])
    index.assign(parents + [entry.position for entry in steps.entries], tenant)
    return steps, parents
