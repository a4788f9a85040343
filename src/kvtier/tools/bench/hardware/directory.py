"""A shared directory's speed, and how well its size holds. Each uses a new folder within it."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.errors import UserError
from kvtier.tools.bench.hardware import limits, rig
from kvtier.tools.bench.hardware.rig import CHUNK_BYTES
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.server import CacheServer, scratch_server
from kvtier.tools.harness.stand_in import hashes_of

_WRITERS = 4
_PROMPT_CHUNKS = 16
_MOST_OVER = 1.1


def reads(directory: str, chunks: int = 224, repeats: int = 7) -> list[Figure]:
    size, prefix_hashes = chunks * CHUNK_BYTES, hashes_of("directory", chunks)
    with (
        _folder_in(directory) as folder,
        scratch_server(size * 3 // 2, *_flags(folder, 2 * size)) as server,
        rig.engine_for(server, 8) as engine,
    ):
        rig.write_down(server, engine, prefix_hashes, "remote")
        return [
            rig.in_turns(
                "remote to pool, against fio",
                "B/s",
                lambda: rig.read_speed(server, engine, prefix_hashes),
                limits.fio(Path(folder)),
                repeats,
            )
        ]


def size(directory: str, chunks: int = 400, fills: int = 4) -> list[Figure]:
    """Four servers write it over so many times at full speed. One is killed half way."""
    wanted = chunks * CHUNK_BYTES
    prompts = math.ceil(fills * chunks / (_WRITERS * _PROMPT_CHUNKS))
    with _folder_in(directory) as folder, ExitStack() as stack:

        def write(server: CacheServer, dies: bool) -> None:
            with rig.engine_for(server, _PROMPT_CHUNKS) as engine:
                for number in range(prompts):
                    wait_until(lambda: _pending(server) <= _PROMPT_CHUNKS, "the remote tier")
                    engine.store(hashes_of(f"{server.pid} {number}", _PROMPT_CHUNKS))
                    if dies and number == prompts // 2:
                        server.kill()
                        return
                wait_until(lambda: not _pending(server), "the remote tier")

        ram, flags = 3 * _PROMPT_CHUNKS * CHUNK_BYTES, _flags(folder, wanted)
        servers = [stack.enter_context(scratch_server(ram, *flags)) for _ in range(_WRITERS)]
        threads = stack.enter_context(ThreadPoolExecutor(_WRITERS))
        writers = [threads.submit(write, server, server is servers[0]) for server in servers]
        largest = 0
        while not all(writer.done() for writer in writers):
            time.sleep(0.01)
            largest = max(largest, bytes_in(folder))
        for writer in writers:
            writer.result()
    name = "the directory at its largest, with four writers"
    return [Figure(name, 100 * largest / wanted, "%", "lower", [], 100 * _MOST_OVER)]


def _folder_in(directory: str) -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix="kvtier-bench-", dir=directory)
    except OSError as error:
        raise UserError(f"Cannot write to {directory!r}: {error.strerror}") from None


def _flags(folder: str, size: int) -> list[str]:
    return ["--remote", Path(folder).as_uri(), "--remote-size", f"{size}B"]


def _pending(server: CacheServer) -> int:
    return server.state().tiers.lower["remote"].pending_writes


def bytes_in(folder: str) -> int:
    total = 0
    for top, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{top}/{name}").st_size
    return total
