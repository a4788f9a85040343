"""A large disk tier at little cost: empty files, as a recovery reads only names and ages."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvtier.errors import UserError
from kvtier.protocol.keys import HASH_BYTES
from kvtier.tools.bench import CHUNK_TOKENS
from kvtier.tools.harness.server import CacheServer

CHUNK_BYTES = 4096
PREFIX_POSITIONS = 20_000 // CHUNK_TOKENS
_LAYOUT = Path("kvtier", "v1")
_SAMPLED_FILES = 4  # a server times each disk by reading a few, and finds the empty ones damaged
_POLL_SECONDS = 0.05


def create(disks: Sequence[Path], shard_ids: Sequence[bytes], chunks: int) -> None:
    """The disks take turns, so each prefix lies on all of them."""
    for disk in disks:
        for first_byte in range(256):
            (disk / _LAYOUT / f"{first_byte:02x}").mkdir(parents=True, exist_ok=True)
    roots = [str(disk / _LAYOUT) for disk in disks]
    for number, name in zip(range(chunks), _endless_names(shard_ids), strict=False):
        path = f"{roots[number % len(roots)]}/{name[:2]}/{name}"
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


def keys_on(disk: Path) -> Iterator[bytes]:
    for folder in (disk / _LAYOUT).glob("??"):
        for name in os.listdir(folder):
            yield bytes.fromhex(name.partition(".")[0])


def wait_for_recovery(server: CacheServer, files: int) -> None:
    """It takes as long as the files are many, so there is no deadline."""
    while (disk := server.disk()).recovering:
        time.sleep(_POLL_SECONDS)
    if disk.chunks < files - _SAMPLED_FILES * len(disk.queues):
        raise UserError(f"The server recovered {disk.chunks} of {files} files")


def _endless_names(shard_ids: Sequence[bytes]) -> Iterator[str]:
    """Each prefix is one chain through all shards, as the first release named its files.

    That is the harder case: only the first shard's name tells the previous position.
    """
    shards = [shard_id.hex() for shard_id in shard_ids]
    while True:
        parent = ""
        for _ in range(PREFIX_POSITIONS):
            prefix_hash = os.urandom(HASH_BYTES).hex()
            for shard in shards:
                key = prefix_hash + shard
                yield f"{key}.{parent}.{CHUNK_BYTES}"
                parent = key
