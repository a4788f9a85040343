"""Mooncake Store as the remote tier: RAM that nodes lend, and a master that knows where it all is.

Its client holds the GIL while it connects, and may go on with a transfer that it has reported as
failed. So this is always run `Isolated`.
"""

import errno
import math
import mmap
import os
import queue
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvtier.backends.base import RefusedError, RemoteBackend, RunawayError
from kvtier.backends.names import KEY_PATTERN, TENANT_PATTERN, entry_name
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, payload_of, verify
from kvtier.backends.threads import Batcher, populate_in_background
from kvtier.backends.urls import url_options
from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.protocol.mapping import address_of

_OPTIONS = ("prefix", "protocol", "device", "address")
_NEIGHBOURS_BYTES = 64 << 20  # the kernel lists mappings that touch each other as one
_ANY_TENANT = f"({TENANT_PATTERN}:)?"
READ_DEPTH = 32  # so that a whole batch waits while one is read
_DEFAULT_PORT = 50051
_BATCH = 64  # values in one call
_CALLS = 64  # that may run at once
_TRIES = 4  # when it is full: the master makes room in the background
_PAUSE_SECONDS = 0.02
_SHUNNED_SECONDS = 30.0
_RENEWED_AT_ONCE = 8  # positions. Within one call, the master takes keys in an order of its own
# The client's codes.
_NO_ROOM, _TOO_LARGE, _NOT_READY, _NOT_FOUND, _EXISTS = -200, -600, -703, -704, -705
_LEASE_EXPIRED, _TRANSFER_FAILED = -707, -800
_ABSENT = (_NOT_READY, _NOT_FOUND, _LEASE_EXPIRED)


class Master(NamedTuple):
    """What a URL says."""

    host: str
    port: int
    prefix: str = "kvtier"
    protocol: str = "tcp"
    device: str = ""
    address: str = ""  # this node's, for the others


def parse_url(url: str) -> Master:
    parts, options = urlsplit(url), url_options(url, _OPTIONS)
    if parts.path.strip("/") or "@" in parts.netloc:
        raise UserError("A Mooncake URL has no path and no password. For a prefix add ?prefix=NAME")
    options["protocol"] = options.get("protocol", "tcp").lower()
    if options["protocol"] not in ("tcp", "rdma"):
        raise UserError("Mooncake's protocol must be tcp or rdma: mend the remote URL")
    if "device" in options and options["protocol"] != "rdma":
        raise UserError("A device is for RDMA: add &protocol=rdma to the remote URL")
    return Master(str(parts.hostname), parts.port or _DEFAULT_PORT, **options)


class Mooncake(RemoteBackend):
    """The store keeps no times. Under an age limit, a name ends with when its chunk was stored."""

    def __init__(
        self,
        master: Master,
        timeout: float,
        max_age: float | None = None,
        lend: int = 0,
        shunned: dict[str, float] | None = None,
    ) -> None:
        self._master = master
        self._prefix = f"{master.prefix}:v{FORMAT}:"
        self._timeout = timeout
        self._max_age = max_age
        self._lend = lend
        self._shunned = shunned or {}  # lenders that a read has failed on, and until when
        self._pool = memoryview(b"")
        self._headers = memoryview(mmap.mmap(-1, _CALLS * _BATCH * HEADER_BYTES))
        self._free_headers: queue.SimpleQueue[int] = queue.SimpleQueue()
        for offset in range(0, len(self._headers), _BATCH * HEADER_BYTES):
            self._free_headers.put(offset)
        # A thread spins while it waits for a transfer, so each way has only one that does.
        self._gets = Batcher(self._get_all, READ_DEPTH // 2)
        self._putting = threading.Lock()
        self._connected: Any = None
        self._connecting = threading.Lock()

    def attach(self, fd: int, pool: memoryview) -> None:
        self._pool = pool

    def close(self) -> None:
        """Or the master would go on sending others to the RAM that was lent."""
        if self._connected and self._lend:
            self._connected.close()

    def state(self) -> dict[str, Any]:
        return {"shunned": self._shunned}

    def check(self) -> None:
        self._exist([self._prefix])

    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes = b""
    ) -> dict[bytes, float]:
        refs = [ChunkRef(key, b"", 0, 0, tenant) for key in chain.from_iterable(rows)]
        found = self._find(refs)
        away = self._out_of_reach([name for name, _ in found.values()])
        return {ref.key: age for ref, (name, age) in found.items() if name not in away}

    def renew(self, rows: list[list[ChunkRef]]) -> set[bytes]:
        """Asking for an entry renews its lease, and the oldest leases are evicted."""
        missing = set()
        for start in range(0, len(rows), _RENEWED_AT_ONCE):
            refs = list(chain.from_iterable(rows[start : start + _RENEWED_AT_ONCE]))
            found = self._find(refs)
            missing |= {ref.key for ref in refs if ref not in found}
        return missing

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        client, name = self.client(), self.entry(ref)
        if self._max_age:
            found = self._find([ref])
            if ref not in found:
                return Outcome.MISSING
            name, _ = found[ref]
        if self._out_of_reach([name]):
            return Outcome.MISSING
        slot = payload_of(ref, pool)
        with self._header_space() as headers:
            header = next(headers)
            addresses, sizes = [address_of(header), address_of(slot)], [HEADER_BYTES, ref.size]
            result = self._gets.call((name, addresses, sizes))
            if result > 0:
                return verify(bytes(header), ref.key, slot)
        if result in _ABSENT:
            return Outcome.MISSING
        if result == _TOO_LARGE or 0 <= client.get_size(name) < sum(sizes):
            return Outcome.CORRUPT
        if result != _TRANSFER_FAILED:
            raise RunawayError(_failure(result))
        raise RunawayError(" ".join([_failure(result), *self._shun_lenders_of(name)]))

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        found, values = self._find(refs), {}
        for ref, date in zip_longest(refs, stored):
            if ref not in found:
                values[self.entry(ref) + self._suffix(date or time.time())] = ref
        names = list(values)
        for start in range(0, len(names), _BATCH):
            self._put({name: values[name] for name in names[start : start + _BATCH]}, pool)

    def delete(self, refs: list[ChunkRef]) -> None:
        names = [self.entry(ref) + suffix for ref in refs for suffix in self._suffixes()]
        for result in self.client().batch_remove(names, True):
            if result not in _ABSENT:
                _checked(result)

    def wipe(self) -> None:
        self._remove(_ANY_TENANT)

    def erase(self, tenant: bytes) -> int:
        return self._remove(f"{tenant.hex()}:")

    def expire(self, seconds: float) -> None:
        """The master goes through all its keys for this. So a node sweeps only if none has left
        a mark in this step, and for the next step too. What was written with no limit also goes.
        """
        now, step = time.time(), self._step_milliseconds() / 1000
        previous, mark = (f"{self._prefix}swept{self._suffix(at)}" for at in (now - step, now))
        if self._exist([mark]) == [0]:
            self.client().batch_put_from([mark], [address_of(self._headers)], [1])
            self.client().batch_remove([previous], True)
            kept = [*self._suffixes(2 * step - now % step), self._suffix(now + step)]
            self._remove(_ANY_TENANT, unless=f"({'|'.join(kept)})$")

    def client(self) -> Any:
        """Once it has connected, it finds a master that restarts by itself."""
        with self._connecting:
            self._connected = self._connected or self._connect()
            return self._connected

    def entry(self, ref: ChunkRef) -> str:
        return self._prefix + entry_name(ref.key, ref.tenant)

    def _suffix(self, stored: float) -> str:
        if not self._max_age:
            return ""
        step = self._step_milliseconds()
        return f"@{int(1000 * stored) // step * step}"

    def _suffixes(self, later: float = 0) -> dict[str, float]:
        """All that a name can have now, with their ages. Not those that are too old `later`."""
        if not self._max_age:
            return {"": 0.0}
        step, now = self._step_milliseconds(), 1000 * time.time()
        oldest = now + 1000 * (later - self._max_age)
        starts = range(int(now) // step * step, int(oldest), -step)
        return {f"@{start}": (now - start) / 1000 for start in starts}

    def _step_milliseconds(self) -> int:
        return int(1000 * (self._max_age or 0) / SWEEPS_PER_LIMIT)

    def _find(self, refs: list[ChunkRef]) -> dict[ChunkRef, tuple[str, float]]:
        """The name and age of each one that is there."""
        suffixes = self._suffixes().items()
        asked = [(ref, self.entry(ref) + suffix, age) for ref in refs for suffix, age in suffixes]
        answers = zip(asked, self._exist([name for _, name, _ in asked]), strict=True)
        return {ref: (name, age) for (ref, name, age), exists in answers if exists}

    def _exist(self, names: list[str]) -> list[int]:
        return list(map(_checked, self.client().batch_is_exist(names))) if names else []

    def _shun_lenders_of(self, name: str) -> set[str]:
        lenders, now = set(), time.monotonic()
        with suppress(Exception):  # no other error may take the place of the read's
            lenders = self._lenders([name])[name]
        still = {lender: until for lender, until in self._shunned.items() if until > now}
        self._shunned = still | dict.fromkeys(lenders, now + _SHUNNED_SECONDS)
        return lenders

    def _out_of_reach(self, names: list[str]) -> set[str]:
        """Or each read from a lender that is cut off would end the client again."""
        shunned = {lender for lender, until in self._shunned.items() if until > time.monotonic()}
        if not (shunned and names):
            return set()
        return {name for name, lenders in self._lenders(names).items() if lenders & shunned}

    def _lenders(self, names: list[str]) -> dict[str, set[str]]:
        return {
            name: {
                replica.get_memory_descriptor().buffer_descriptor.transport_endpoint
                for replica in replicas
                if replica.is_memory_replica()
            }
            for name, replicas in self.client().batch_get_replica_desc(names).items()
        }

    def _get_all(self, gets: list[tuple[str, list[int], list[int]]]) -> list[int]:
        names, addresses, sizes = map(list, zip(*gets, strict=True))
        if len(set(names)) < len(names):  # the client would fill one place for each name
            return [result for get in gets for result in self._get_all([get])]
        return list(self.client().batch_get_into_multi_buffers(names, addresses, sizes))

    def _put(self, values: dict[str, ChunkRef], pool: memoryview) -> None:
        with self._header_space() as headers:
            addresses = {}
            for (name, ref), header in zip(values.items(), headers, strict=False):
                slot = payload_of(ref, pool)
                header[:] = header_for(ref.key, slot)
                addresses[name] = [address_of(header), address_of(slot)]
            for _ in range(_TRIES):
                sizes = [[HEADER_BYTES, values[name].size] for name in addresses]
                with self._putting:
                    results = self.client().batch_put_from_multi_buffers(
                        list(addresses), list(addresses.values()), sizes
                    )
                for name, result in zip(list(addresses), results, strict=True):
                    if result == _TRANSFER_FAILED:  # the other nodes can still be read
                        raise RefusedError(_failure(result))
                    if result not in (_NO_ROOM, _EXISTS):
                        _checked(result)
                    if result != _NO_ROOM:
                        del addresses[name]
                if not addresses:
                    return
                time.sleep(_PAUSE_SECONDS)
        raise OSError(
            errno.ENOSPC, "the store has no room: give nodes a --remote-lend, or a larger one"
        )

    def _remove(self, owner: str, unless: str = "") -> int:
        """Our entries, leased or not. The arguments are patterns for before and after a key."""
        prefix = re.sub(r"([\\^$.*+?()\[\]{}|])", r"\\\1", self._prefix)
        spared = f"(?!{unless})" if unless else ""
        pattern = f"^{prefix}{owner}{KEY_PATTERN}{spared}(@[0-9]+)?$"
        return _checked(self.client().remove_by_regex(pattern, True))

    @contextmanager
    def _header_space(self) -> Iterator[Iterator[memoryview]]:
        """RDMA reaches only memory that has been registered."""
        offset = self._free_headers.get()
        try:
            starts = range(offset, offset + _BATCH * HEADER_BYTES, HEADER_BYTES)
            yield (self._headers[start : start + HEADER_BYTES] for start in starts)
        finally:
            self._free_headers.put(offset)

    def _connect(self) -> Any:
        master = self._master
        # The client would try for seconds, and not say what is wrong.
        with socket.create_connection((master.host, master.port), self._timeout) as connection:
            address = master.address or connection.getsockname()[0]
        seconds = str(math.ceil(self._timeout))
        for variable, value in {
            "MC_TCP_BIND_ADDRESS": address,
            "MC_TCP_STATUS_TIMEOUT_SEC": seconds,
            "MC_TCP_PROGRESS_TIMEOUT_SEC": seconds,
            "MC_TCP_SLICE_SIZE": str(1 << 20),
            "MC_STORE_CLIENT_SETUP_RETRIES": "3",
            "MC_LOG_LEVEL": "ERROR",
        }.items():
            os.environ.setdefault(variable, value)
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise OSError(f"{error}: install libibverbs1 and libcurl4") from None
        client = MooncakeDistributedStore()
        host = f"[{master.host}]" if ":" in master.host else master.host
        transport = master.protocol, master.device
        if client.setup(
            address, "P2PHANDSHAKE", self._lend, 0, *transport, f"{host}:{master.port}"
        ):
            raise RunawayError(
                "Mooncake's client cannot start: check that this is a master of the same release, "
                "and the URL's options. Its own lines in the log say more"
            )
        for memory in filter(len, (self._headers, self._pool)):
            if client.register_buffer(address_of(memory), len(memory)):
                raise RunawayError("Mooncake cannot register the pool: raise ulimit -l")
        if self._lend and (lent := lent_range(Path("/proc/self/maps").read_bytes(), self._lend)):
            populate_in_background(*lent)
        return client


def lent_range(maps: bytes, lend: int) -> tuple[int, int] | None:
    """The lent RAM's address and size. The client tells neither, and leaves it untouched on TCP."""
    spans = re.findall(rb"(?m)^(\w+)-(\w+) rw-p 0+ 00:00", maps)
    found = [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in spans]
    fitting = [span for span in found if lend <= span[1] <= lend + _NEIGHBOURS_BYTES]
    return min(fitting, key=lambda span: span[1], default=None)


def _checked(result: int) -> int:
    if result < 0:
        raise ConnectionError(_failure(result))
    return result


def _failure(code: int) -> str:
    who = "a node that lends RAM" if code == _TRANSFER_FAILED else "the master"
    return f"{who} failed or cannot be reached (Mooncake's code {code})"
