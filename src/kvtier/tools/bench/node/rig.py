"""A node of one size: its disks, the prompts that are really stored, and its servers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvtier.errors import UserError
from kvtier.tools.bench import empty_files
from kvtier.tools.bench.empty_files import CHUNK_BYTES, PREFIX_POSITIONS
from kvtier.tools.bench.node.engine import Prompt, WireEngine, shard_ids
from kvtier.tools.bench.options import Node
from kvtier.tools.harness.processes import wait_until
from kvtier.tools.harness.server import CacheServer
from kvtier.tools.harness.stand_in import hashes_of

DISKS = 4
_WAITERS_PER_DOCUMENT = 10
_FEWEST_DOCUMENTS = 3  # more than the smallest pool holds
_DISK_BANDWIDTH = "10MB"  # 2,400 chunks a second from each disk
_DOCUMENTS_PER_FLUSH = 8


def count_documents(workload: Node) -> int:
    """They must also fit the run at a tenth of the chunks, which has the same waiters."""
    each = PREFIX_POSITIONS * (workload.tp + 1)
    fitting = workload.chunks // 10 // each
    if fitting < _FEWEST_DOCUMENTS:
        raise UserError(
            f"a tenth of {workload.chunks:,} chunks cannot hold the waiters' prompts: "
            f"give --chunks {10 * _FEWEST_DOCUMENTS * each} or more, or lower --tp"
        )
    return min(fitting, max(_FEWEST_DOCUMENTS, workload.waiters // _WAITERS_PER_DOCUMENT))


class Rig:
    """A document is a stored prompt of 20,000 tokens. Each has a counterpart at TP=1."""

    def __init__(self, workload: Node, chunks: int, folder: Path, socket: Path, log: Path) -> None:
        self.tp, self.chunks = workload.tp, chunks
        self.disks = [folder / f"disk{number}" for number in range(DISKS)]
        self.ready_seconds: list[float] = []  # of each start
        self._socket, self._log = socket, log
        count = count_documents(workload)
        self.documents = [hashes_of(f"document {n}", PREFIX_POSITIONS) for n in range(count)]
        self.tp1_documents = [hashes_of(f"at TP=1 {n}", PREFIX_POSITIONS) for n in range(count)]
        self.waiters = [
            self.documents[number * count // workload.waiters] + hashes_of(f"question {number}", 1)
            for number in range(workload.waiters)
        ]
        self._real_chunks = count * PREFIX_POSITIONS * (self.tp + 1)

    @contextmanager
    def filled_server(self) -> Iterator[CacheServer]:
        """Fills the disks. The server that did so has all documents in RAM too."""
        bulk = self.chunks - self._real_chunks
        empty_files.create(self.disks, shard_ids(self.tp), bulk)
        with self._server(self._real_chunks * 3 // 2) as server:
            empty_files.wait_for_recovery(server, bulk)
            _store(server, self.tp, self.documents)
            _store(server, 1, self.tp1_documents)
            yield server

    @contextmanager
    def slow_server(self) -> Iterator[CacheServer]:
        """Requests must wait: its disks are slow, and its pool holds one document in twenty."""
        pool_chunks = max(2, len(self.documents) // 20) * PREFIX_POSITIONS * self.tp
        began = time.perf_counter()
        with self._server(pool_chunks, "--disk-bandwidth", _DISK_BANDWIDTH) as server:
            self.ready_seconds.append(time.perf_counter() - began)
            yield server

    @contextmanager
    def losing(self, disk: Path) -> Iterator[None]:
        """A server would make a deleted folder again, so a plain file takes its place."""
        away = disk.rename(disk.with_suffix(".lost"))
        disk.touch()
        yield
        disk.unlink()
        away.rename(disk)

    @contextmanager
    def _server(self, pool_chunks: int, *flags: str) -> Iterator[CacheServer]:
        sizes = ["--ram", f"{pool_chunks * CHUNK_BYTES}B", "--disk-size", "1PB"]
        disks = [f"--disk={disk}" for disk in self.disks]
        server = CacheServer(*sizes, *disks, *flags, socket=self._socket, log=self._log)
        try:
            yield server.start().wait()
        finally:
            server.kill()


def _store(server: CacheServer, tp: int, documents: list[Prompt]) -> None:
    def written() -> bool:
        return not server.disk().pending_writes

    with WireEngine(server.socket, tp) as engine:
        for first in range(0, len(documents), _DOCUMENTS_PER_FLUSH):
            for document in documents[first : first + _DOCUMENTS_PER_FLUSH]:
                if (stored := engine.store(document)) < len(document):
                    raise UserError(f"The server stored {stored} of {len(document)} chunks")
            wait_until(written, "the disks to be written")
