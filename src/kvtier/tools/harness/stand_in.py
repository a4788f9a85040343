"""An engine without a model: its KV is an array, and it moves that as a real engine would."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvtier import protocol
from kvtier.engine.copiers.base import Device
from kvtier.engine.copiers.cpu import Cpu
from kvtier.engine.layout import Layout, Pages
from kvtier.engine.transfer import ChunkCopy, Load, Store, Transfer
from kvtier.engine.worker.shard import open_shard
from kvtier.errors import UserError
from kvtier.protocol import keys
from kvtier.protocol.client import Client, wait_for
from kvtier.protocol.geometry import Geometry, Group

_TIMEOUT_SECONDS = 30.0
_BUSY_SECONDS = 0.003  # an engine polls for its answer: it does not sleep and need waking
_PAGE_BYTES = 4096


def hashes_of(name: str, count: int) -> list[bytes]:
    """The prefix hashes of a prompt. The same name gives the same ones."""
    return [keys.prefix_hash(name.encode(), number.to_bytes(8)) for number in range(count)]


def aligned_bytes(*shape: int) -> NDArray[np.uint8]:
    """Resident and page-aligned, as an engine's KV is."""
    size = int(np.prod(shape))
    spare = np.ones(size + _PAGE_BYTES, np.uint8)
    return spare[-spare.ctypes.data % _PAGE_BYTES :][:size].reshape(shape)


class StandIn:
    """`kv` is indexed by layer, block and byte, unless the KV is given as `pages` on a `device`.

    A call's chunks take `blocks` in turn: by default, those from 0 on.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str],
        *,
        layers: int = 2,
        blocks: int = 64,
        block_tokens: int = 128,
        page_bytes: int = 4096,
        name: str = "stand-in",
        device: Device | None = None,
        pages: Sequence[Pages] = (),
        copy_path: str = "auto",
        deadline: float = _TIMEOUT_SECONDS,
    ) -> None:
        if not pages:
            self.kv = aligned_bytes(layers, blocks, page_bytes)
            pages = [Pages(layer.ctypes.data, page_bytes, page_bytes) for layer in self.kv]
        layout, groups = Layout([pages], blocks), (Group(block_tokens),)
        engine, socket = f"{name}-{os.urandom(4).hex()}", os.fspath(socket)
        self.part = keys.shard_id({"stand-in": [block_tokens, *(page.size for page in pages)]})
        group_shard = protocol.GroupShard(self.part, layout.block_bytes[0])
        worker = protocol.WorkerHello(engine, 0, (group_shard,))
        hello = protocol.SchedulerHello(engine, name, "stand-in", "kv_both", {}, groups, 1)
        self._numbers = itertools.count()
        self.ticket = 0  # the latest
        self.salt: str | None = None  # of the requests from now on
        self._arrived = 0.0
        self.client = Client(socket, hello)
        self.shard = open_shard(
            socket, worker, layout, lambda: device or Cpu(), copy_path, deadline
        )
        try:
            welcome = self._receive(protocol.Welcome)
        except UserError:
            self.close()
            raise
        assert isinstance(welcome, protocol.Welcome)
        self.chunk_tokens = Geometry.fit(groups, welcome.chunk_size).chunk_tokens
        self.chunk_blocks = self.chunk_tokens // block_tokens
        self.chunk_bytes = self.chunk_blocks * layout.block_bytes[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.shard.stop()
        self.client.close()

    def look_up(self, prefix_hashes: list[bytes], request_id: str = "") -> protocol.LookupResult:
        """Ends the previous request and opens a ticket for a new one."""
        self.end_request()
        self.ticket = next(self._numbers) + 1
        tokens = len(prefix_hashes) * self.chunk_tokens + 1
        self._arrived, tenant = time.time(), keys.tenant_id(self.salt)
        lookup = protocol.Lookup(
            self.ticket, prefix_hashes, request_id=request_id, prompt_tokens=tokens, tenant=tenant
        )
        self.client.send(lookup)
        while True:
            result = self._receive(protocol.LookupResult)
            if isinstance(result, protocol.LookupResult) and result.ticket == self.ticket:
                return result

    def end_request(self) -> None:
        self.client.send(protocol.Close(self.ticket))

    def store(self, prefix_hashes: list[bytes], blocks: Sequence[int] | None = None) -> int:
        """How many of the chunks are in the pool. The server may hear of the last ones later."""
        chunks = self.copies(prefix_hashes, blocks)
        tenant = keys.tenant_id(self.salt)
        return self._run(Store(next(self._numbers), self.ticket, chunks, tenant, self._arrived))

    def load(self, prefix_hashes: list[bytes], blocks: Sequence[int] | None = None) -> int:
        """How many of the leading chunks arrived."""
        chunks = self.copies(prefix_hashes, blocks)
        return self._run(Load(next(self._numbers), self.ticket, chunks))

    def copies(self, prefix_hashes: list[bytes], blocks: Sequence[int] | None) -> list[ChunkCopy]:
        per = self.chunk_blocks
        table = list(range(len(prefix_hashes) * per) if blocks is None else blocks)
        chunks, parent = [], None
        for n, prefix_hash in enumerate(prefix_hashes):
            chunks.append(ChunkCopy(0, prefix_hash, table[n * per : (n + 1) * per], parent))
            parent = prefix_hash
        return chunks

    def _run(self, transfer: Transfer) -> int:
        began = time.monotonic()
        self.shard.start([transfer])
        while not (finished := self.shard.take_finished()):
            time.sleep(0.0002 + (time.monotonic() - began) / 400)  # leaves the CPU to the copy
        return finished[0].copied

    def _receive(self, kind: type[protocol.Message]) -> protocol.Message:
        """The newest message of this kind among the next to arrive."""
        client, began = self.client, time.monotonic()
        while time.monotonic() - began < _TIMEOUT_SECONDS:
            messages = client.poll(expecting=True)
            if client.wire is None or client.silent:
                break
            client.wire.drop_fd()
            for message in reversed(messages):
                if isinstance(message, kind):
                    return message
            if time.monotonic() - began > _BUSY_SECONDS:
                wait_for(client.wire, 0.1)
        raise UserError(f"No kvtier server answers at {client.path!r}")
