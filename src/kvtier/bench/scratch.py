"""A server for one measurement, which shares nothing with any other."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtier.bench.processes import CacheServer
from kvtier.settings import ENV_PREFIX


@contextmanager
def scratch_server(
    ram: int, *flags: str, env: Mapping[str, str] | None = None
) -> Iterator[CacheServer]:
    # The user's variables may name a running server's disk or remote. An empty one counts as unset.
    unset = {name: "" for name in os.environ if name.startswith((ENV_PREFIX, "DYN_KVBM_"))}
    with TemporaryDirectory(prefix="kvtier-") as folder:
        socket, log = Path(folder, "socket"), Path(folder, "server.log")
        server = CacheServer(
            "--ram", f"{ram}B", *flags, socket=socket, log=log, env=unset | dict(env or {})
        )
        try:
            yield server.start().wait()
        finally:
            server.kill()
