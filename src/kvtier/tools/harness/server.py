"""kvtier's server as a child process."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from kvtier.errors import UserError
from kvtier.protocol.status import DiskStatus, Status
from kvtier.tools.harness.processes import Process, free_port, wait_until


class CacheServer(Process):
    """`kvtier serve`. It keeps its socket and its port when it is started again."""

    def __init__(
        self, *serve_flags: str, socket: Path, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.socket, port = socket, free_port()
        command = [sys.executable, "-m", "kvtier", "serve", "--socket", str(socket)]
        super().__init__([*command, "--http-port", str(port), *serve_flags], port, log, env)

    def connector(self, role: str = "kv_both", **extra: object) -> dict[str, Any]:
        return {
            "kv_connector": "KVTierConnector",
            "kv_role": role,
            "kv_connector_module_path": "kvtier.vllm",
            "kv_connector_extra_config": {"socket": str(self.socket), **extra},
        }

    def status(self) -> Any:
        """As JSON, which is what users' programs see."""
        return json.loads(self.call("/status"))

    def state(self) -> Status:
        return msgspec.json.decode(self.call("/status"), type=Status)

    def disk(self) -> DiskStatus:
        disk = self.state().tiers.disk
        assert disk is not None
        return disk

    def clear(self, tier: str = "all") -> None:
        self.call(f"/clear?tier={tier}", "POST")

    def wait_for_engines(self, count: int = 1) -> None:
        def connected() -> bool:
            engines = self.state().engines
            for engine in engines:
                if engine.trouble:
                    raise UserError(f"the engine serves without the cache: {engine.trouble}")
            return len([engine for engine in engines if engine.ready]) >= count

        wait_until(connected, f"{count} engine(s) to connect to the cache server: see {self.log}")


@contextmanager
def scratch_server(
    ram: int, *flags: str, env: Mapping[str, str] | None = None
) -> Iterator[CacheServer]:
    """One for a single measurement, which shares nothing with any other."""
    with TemporaryDirectory(prefix="kvtier-") as folder:
        socket, log = Path(folder, "socket"), Path(folder, "server.log")
        server = CacheServer("--ram", f"{ram}B", *flags, socket=socket, log=log, env=env)
        try:
            yield server.start().wait()
        finally:
            server.kill()
