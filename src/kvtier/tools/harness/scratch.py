"""A server for one measurement, which shares nothing with any other."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.tools.harness.processes import CacheServer


@contextmanager
def scratch_server(
    ram: int, *flags: str, env: Mapping[str, str] | None = None
) -> Iterator[CacheServer]:
    with TemporaryDirectory(prefix="kvtier-") as folder:
        socket, log = Path(folder, "socket"), Path(folder, "server.log")
        server = CacheServer("--ram", f"{ram}B", *flags, socket=socket, log=log, env=env)
        try:
            yield server.start().wait()
        finally:
            server.kill()
