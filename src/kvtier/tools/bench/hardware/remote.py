"""The remote tier's speed, and what its outage costs. Only entries written here are deleted."""

import csv
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from kvtier.backends.mooncake import Mooncake, parse_url
from kvtier.backends.pool import Pool
from kvtier.backends.record import HEADER_BYTES
from kvtier.backends.remote import open_remote
from kvtier.core.index.pages import padded
from kvtier.core.tiers.ops import ChunkRef
from kvtier.core.tiers.remote import RemoteTier
from kvtier.errors import UserError
from kvtier.settings import load_settings, remote_scheme
from kvtier.tools.bench.hardware import rig
from kvtier.tools.bench.hardware.limits import Sample
from kvtier.tools.bench.hardware.rig import CHUNK_BYTES
from kvtier.tools.bench.results import Figure
from kvtier.tools.harness.processes import HOST, wait_until
from kvtier.tools.harness.server import CacheServer, scratch_server
from kvtier.tools.harness.stand_in import StandIn, hashes_of

_LOOKUP_CHUNKS = 80


def reads(url: str, chunks: int = 64, repeats: int = 7) -> list[Figure]:
    """Against the client library alone, and valkey-benchmark where that can be used."""
    settings = load_settings({"remote": url}, {})
    backend = open_remote(settings)
    if remote_scheme(url) == "mooncake":  # in this process, so that its client can be timed
        backend = Mooncake(parse_url(url), settings.timeout)
    try:
        backend.check()
    except Exception as error:
        raise UserError(f"Cannot reach {backend.name}: {backend.describe(error)}") from None
    size, prefix_hashes = chunks * CHUNK_BYTES, hashes_of(os.urandom(16).hex(), chunks)
    with (
        scratch_server(2 * size, env={"KVTIER_REMOTE": url}) as server,
        rig.engine_for(server, 8) as engine,
    ):
        keys = [prefix_hash + engine.part for prefix_hash in prefix_hashes]
        try:
            rig.write_down(server, engine, prefix_hashes, "remote")
            return [
                rig.in_turns(
                    f"remote to pool, against {name}",
                    "B/s",
                    lambda: rig.read_speed(server, engine, prefix_hashes),
                    limit,
                    repeats,
                )
                for name, limit in _limits(url, backend, keys).items()
            ]
        finally:
            backend.delete([ChunkRef(key, b"", CHUNK_BYTES) for key in keys])


def outage(url: str, repeats: int = 300) -> list[Figure]:
    """A cold lookup with the breaker open, against no remote. Nothing else in a request differs."""
    with socket.socket() as refusing, ExitStack() as stack:
        refusing.bind((HOST, 0))
        address = f"{HOST}:{refusing.getsockname()[1]}"
        dead = {
            "s3": f"s3://b?endpoint=http://{address}",
            "mooncake": f"mooncake://{address}",
        }.get(remote_scheme(url), f"valkey://{address}")
        env = {"KVTIER_REMOTE": dead, "AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}
        down = stack.enter_context(scratch_server(1 << 24, env=env | {"NO_PROXY": HOST}))
        without = stack.enter_context(scratch_server(1 << 24))
        wait_until(lambda: not down.state().tiers.queues[0].up, "the breaker")

        def lookups(server: CacheServer) -> Sample:
            engine = stack.enter_context(StandIn(server.socket))
            return lambda: (
                1000 * rig.lookup_seconds(engine, hashes_of(os.urandom(8).hex(), _LOOKUP_CHUNKS), 0)
            )

        name = "lookup with the remote down, against none"
        return [rig.in_turns(name, "ms", lookups(down), lookups(without), repeats)]


def _limits(url: str, backend: Any, keys: list[bytes]) -> dict[str, Sample]:
    if remote_scheme(url) == "s3":
        from kvtier.backends.s3 import path_of

        return {"obstore": _bare(lambda key: backend.bucket.get(path_of(key)).bytes(), keys)}
    if isinstance(backend, Mooncake):
        return _bare_mooncake(backend, keys)
    client, parts = backend.client().library, urlsplit(url)
    limits = {"valkey-py": _bare(lambda key: client.get(backend.entry(key)), keys)}
    plain = parts.scheme in ("valkey", "redis") and "@" not in parts.netloc
    if plain and not hasattr(client, "get_nodes") and shutil.which("valkey-benchmark"):
        command = ["valkey-benchmark", "-h", str(parts.hostname), "-p", str(parts.port or 6379)]
        command += ["--dbnum", parts.path.strip("/") or "0", "-c", str(RemoteTier.read_depth)]
        command += ["--csv", "-n", str(4 * len(keys)), "GET", backend.entry(keys[0]).decode()]

        def benchmark() -> float:
            (row,) = csv.DictReader(subprocess.check_output(command, text=True).splitlines())
            return float(row["rps"]) * CHUNK_BYTES

        limits["valkey-benchmark"] = benchmark
    return limits


def _bare(get: Callable[[bytes], Any], keys: list[bytes]) -> Sample:
    """As many reads at once as the server makes, with no checksum and no pool."""

    def read() -> int:
        with ThreadPoolExecutor(RemoteTier.read_depth) as threads:
            return sum(threads.map(lambda key: len(get(key) or b"") > CHUNK_BYTES, keys))

    return lambda: len(keys) * CHUNK_BYTES / rig.timed(read, len(keys))


def _bare_mooncake(backend: Mooncake, keys: list[bytes]) -> dict[str, Sample]:
    """Straight into a pool, with no checksum."""
    client, size = backend.client(), HEADER_BYTES + CHUNK_BYTES
    names = [backend.entry(ChunkRef(key, b"", CHUNK_BYTES)) for key in keys]
    buffer = np.frombuffer(Pool(len(keys) * padded(size)).view, np.uint8).reshape(len(keys), -1)
    client.register_buffer(buffer.ctypes.data, buffer.size)

    def get(places: Sequence[int]) -> int:
        wanted, addresses = [names[at] for at in places], [buffer[at].ctypes.data for at in places]
        return int(client.batch_get_into(wanted, addresses, [size] * len(places)).count(size))

    def one_by_one() -> int:
        with ThreadPoolExecutor(RemoteTier.read_depth) as threads:
            return sum(threads.map(get, ([at] for at in range(len(keys)))))

    def speed(way: Callable[[], int]) -> Sample:
        return lambda: len(keys) * CHUNK_BYTES / rig.timed(way, len(keys))

    return {
        "Mooncake's client in one call": speed(lambda: get(range(len(keys)))),
        "Mooncake's client, a call a chunk": speed(one_by_one),
    }
