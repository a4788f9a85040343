"""What a soak runs on: a server with its tiers and tenants, and two engines for each model."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from kvtier.protocol.keys import tenant_id
from kvtier.settings.remote import remote_directory, remote_scheme
from kvtier.tools.bench.options import ModelShape, Remote, SoakSetup
from kvtier.tools.bench.paced import LAYER_BYTES, PacedEngine, least_bytes_per_token
from kvtier.tools.bench.session import Session
from kvtier.tools.bench.systems import server_flags
from kvtier.tools.harness.processes import Process
from kvtier.tools.harness.server import CacheServer

MOST_TOKENS = 10_000  # in a request
_WORKER = "kvtier.tools.bench.soak.worker.VerifyingWorker"
_SALTED_TENANTS = 3
_REMOTE_SIZE = "2GB"


@dataclass
class Pair:
    """Two engines with one model. The survivor is never killed."""

    shape: ModelShape
    model: Path
    survivor: PacedEngine
    victim: PacedEngine
    victim_is_up: bool = True


class Rig:
    def __init__(
        self, session: Session, setup: SoakSetup, remote: Remote, folders: ExitStack
    ) -> None:
        self._session, self._setup, self._folders = session, setup, folders
        self.disk = folders.enter_context(session.disk_folder())
        # Random, so that an erasure cannot reach anybody else's entries in a shared store.
        self.salts = [secrets.token_hex(16) for _ in range(_SALTED_TENANTS)]
        self.small_tenant = tenant_id(self.salts[0]).hex()
        self.small_disk_quota = setup.disk_size // 8
        self.remote_link: Path | None = None  # to the remote's directory, if it is one
        self.server = CacheServer(
            *self._quota_flags(),
            *server_flags(setup, self.disk),
            socket=session.socket,
            log=session.logs / "server.log",
            env=self._own_remote(remote).variables(),
        )
        shapes = [setup.shape] if setup.shape else list(ModelShape)
        self.pairs = [self._pair(shape) for shape in shapes]

    @property
    def processes(self) -> list[Process]:
        engines = [engine for pair in self.pairs for engine in (pair.survivor, pair.victim)]
        return [self.server, *engines]

    def _quota_flags(self) -> list[str]:
        ram, disk = self._setup.ram, self._setup.disk_size
        return [
            f"--ram-quota={ram // 2}B",
            f"--ram-quota={self.small_tenant}={ram // 4}B",
            f"--disk-quota={disk // 2}B",
            f"--disk-quota={self.small_tenant}={self.small_disk_quota}B",
        ]

    def _own_remote(self, remote: Remote) -> Remote:
        """Files get damaged, so a directory that the user names only holds a folder of ours."""
        if remote.remote and remote_scheme(remote.remote) != "file":
            return remote
        parent = Path(remote_directory(remote.remote)) if remote.remote else None
        self.remote_link = self._session.scratch / "remote"
        self.remote_link.symlink_to(self._folders.enter_context(self._session.disk_folder(parent)))
        size = remote.remote_size or _REMOTE_SIZE
        return replace(remote, remote=self.remote_link.as_uri(), remote_size=size)

    def _pair(self, shape: ModelShape) -> Pair:
        setup, model = self._setup, self._session.scratch / shape
        bytes_per_token = setup.bytes_per_token
        if (least := least_bytes_per_token(shape)) > LAYER_BYTES:
            bytes_per_token = max(1, bytes_per_token // least) * least  # whole runs of its layers
        survivor, victim = (
            PacedEngine(
                model,
                device_bytes=setup.device,
                max_tokens=MOST_TOKENS,
                prefill_speed=setup.prefill_speed,
                bytes_per_token=bytes_per_token,
                shape=shape,
                worker=_WORKER,
                connector=self.server.connector(),
                log=self._session.logs / f"{shape}-{name}.log",
            )
            for name in ("survivor", "victim")
        )
        return Pair(shape, model, survivor, victim)
