"""Valkey or Redis as the remote tier, alone or as a cluster."""

import errno
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import valkey
from valkey.exceptions import AskError, OutOfMemoryError

from kvtier.backends.base import RefusedError, RemoteBackend
from kvtier.backends.names import KEY_PATTERN, TENANT_PATTERN, entry_name
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, payload_of, verify
from kvtier.backends.urls import url_options
from kvtier.backends.valkey_client import ValkeyClient, borrowed, reply_from
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.settings import without_credentials

_OPTIONS = ("prefix", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_SCAN_KEYS = 1000
_LEAST_VALUE_LIMIT = 1 << 20  # that a store can be given
_OURS = re.compile(f"({TENANT_PATTERN}:)?{KEY_PATTERN}".encode())


class _Value(NamedTuple):
    entry: bytes
    header: bytes
    slot: memoryview
    seconds: int  # until it expires


class Valkey(RemoteBackend):
    """The client connects and routes. Chunks bypass its buffers, which copy with the GIL held."""

    has_unlabelled = True

    def __init__(self, url: str, ttl: float, timeout: float, max_age: float | None = None) -> None:
        parts, options = urlsplit(url), url_options(url, _OPTIONS)
        if not re.fullmatch(r"/?\d*", parts.path):
            raise UserError(
                "A Valkey URL's path is a database number. For a prefix add ?prefix=NAME"
            )
        self._prefix = f"{options.pop('prefix', 'kvtier')}:v{FORMAT}:"
        self._tls = options if parts.scheme in ("valkeys", "rediss") else None
        if options and self._tls is None:
            raise UserError("The ssl_ options need TLS: begin the remote URL with valkeys://")
        if options.get("ssl_cert_reqs", "none") not in ("required", "optional", "none"):
            raise UserError("ssl_cert_reqs must be required or none: mend the remote URL")
        self.name = without_credentials(url)
        self.secrets = (parts.password or "", unquote(parts.password or ""))
        netloc = parts.netloc if parts.port else f"{parts.netloc.removesuffix(':')}:6379"
        # The scheme is dropped because it would override our connection class.
        self._url, self._host = f"valkey://{netloc}{parts.path}", str(parts.hostname)
        self._ttl = max(1, int(max_age) if max_age else round(ttl))
        self._has_age_limit = max_age is not None
        self._timeout = timeout
        self._connected: ValkeyClient | None = None
        self._connecting = threading.Lock()

    def check(self) -> None:
        """After an outage the store may be another one, or a cluster with other nodes."""
        self._connected = None
        self.client()

    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes = b""
    ) -> dict[bytes, float]:
        keys = list(chain.from_iterable(rows))
        ages = self._ages([self.entry(key, tenant) for key in keys])
        return {key: age for key, age in zip(keys, ages, strict=True) if age is not None}

    def renew(self, rows: list[list[ChunkRef]]) -> set[bytes]:
        """The store's clock of uses ticks once a second. So a tail also expires a little sooner."""
        refs = list(chain.from_iterable(rows))
        entries = [self.entry(ref.key, ref.tenant) for ref in refs]
        if self._has_age_limit:
            found = self.client().ask([("TOUCH", entry) for entry in entries])
        else:
            sooner = [len(rows) - number for number, row in enumerate(rows) for _ in row]
            found = self._prolong(entries, sooner)
        return {ref.key for ref, exists in zip(refs, found, strict=True) if not exists}

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        entry, slot = self.entry(ref.key, ref.tenant), payload_of(ref, pool)
        with borrowed(self.client().node_of(entry)) as connection:
            connection.send_command("GET", entry)
            with connection._sock.makefile("rb") as reply:
                start = reply.readline(32)
                if start == b"$-1\r\n":
                    return Outcome.MISSING
                if start == b"$%d\r\n" % (HEADER_BYTES + ref.size):
                    header = reply.read(HEADER_BYTES)
                    if reply.readinto(slot) < ref.size or reply.read(2) != b"\r\n":
                        raise ConnectionResetError("the store hung up within a value")
                    return verify(header, ref.key, slot)
            connection.disconnect()  # the rest of the reply is unread
        return self._read_slowly(entry, ref.key, slot)

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        entries, values = [self.entry(ref.key, ref.tenant) for ref in refs], []
        for ref, entry, age, date in zip_longest(refs, entries, self._ages(entries), stored):
            elapsed = max(0, time.time() - date) if date else 0
            life = int(self._ttl - elapsed)
            if age is None and life > 0:
                slot = payload_of(ref, pool)
                values.append(_Value(entry, header_for(ref.key, slot), slot, life))
        with _refusals():
            self.client().on_each(
                (value.entry for value in values),
                lambda node, places: self._write_batch(node, [values[at] for at in places]),
            )

    def delete(self, refs: list[ChunkRef]) -> None:
        self._unlink([self.entry(ref.key, ref.tenant) for ref in refs])

    def wipe(self) -> None:
        for entries in self._scan(""):
            self._unlink(entries)

    def erase(self, tenant: bytes) -> int:
        return sum(map(self._unlink, self._scan(f"{tenant.hex()}:")))

    def expire(self, seconds: float) -> None:
        """Only those that were written under a longer limit, or none, would stay too long."""
        for entries in self._scan(""):
            pairs = zip(entries, self._ages(entries), strict=True)
            self._unlink([entry for entry, age in pairs if age is None])

    def advice(self) -> tuple[str, str] | None:
        try:
            memory = self.client().library.info("memory")
        except valkey.ResponseError:  # an ACL may deny it
            return None
        if memory.get("maxmemory") != 0 and memory.get("maxmemory_policy") != "noeviction":
            return None
        policy = "allkeys-lru" if self._has_age_limit else "volatile-ttl"
        return (
            "the store evicts nothing, so it will fill up",
            f"Set its maxmemory, and its maxmemory-policy to {policy}.",
        )

    def client(self) -> ValkeyClient:
        with self._connecting:
            client = self._connected or ValkeyClient(
                self._url, self._host, self._tls, self._timeout
            )
            self._connected = client
            return client

    def entry(self, key: bytes, tenant: bytes = b"") -> bytes:
        return (self._prefix + entry_name(key, tenant)).encode()

    def _scan(self, start: str) -> Iterator[list[bytes]]:
        """Batches of our entries whose names go on like this after the prefix."""
        pattern = re.sub(r"([\\*?\[\]])", r"\\\1", self._prefix) + f"{start}*"
        length = len(self._prefix.encode())
        names = self.client().library.scan_iter(match=pattern, count=_SCAN_KEYS)
        ours = (name for name in names if _OURS.fullmatch(name, length))
        while entries := list(islice(ours, _SCAN_KEYS)):
            yield entries

    def _read_slowly(self, entry: bytes, key: bytes, slot: memoryview) -> Outcome:
        """For all that is unusual: a redirection, an error, or a value of another size."""
        library = self.client().library
        try:
            size = library.strlen(entry)
        except valkey.ResponseError as error:
            if "WRONGTYPE" in str(error):
                return Outcome.CORRUPT
            raise
        if size != HEADER_BYTES + len(slot):
            return Outcome.CORRUPT if library.exists(entry) else Outcome.MISSING
        value = memoryview(library.get(entry) or b"")
        if len(value) != size:
            return Outcome.MISSING
        slot[:] = value[HEADER_BYTES:]
        return verify(bytes(value[:HEADER_BYTES]), key, slot)

    def _write_batch(self, node: Any, batch: list[_Value]) -> None:
        try:
            replies = _send_values(node, batch)
        except valkey.ConnectionError:
            largest = HEADER_BYTES + max(len(value.slot) for value in batch)
            if largest <= _LEAST_VALUE_LIMIT or not node.ping():
                raise
            raise RefusedError(
                f"the store hangs up on a value of {largest} bytes: raise its proto-max-bulk-len "
                "and client-query-buffer-limit, or lower --chunk-size"
            ) from None
        for (entry, header, slot, life), reply in zip(batch, replies, strict=True):
            if isinstance(reply, AskError):  # MOVED too: the cluster is resharding
                self.client().library.setex(entry, life, header + slot)
            elif isinstance(reply, Exception):
                raise reply

    def _ages(self, entries: list[bytes]) -> list[float | None]:
        """In one round trip; None if it is absent. Without an age limit, asking renews it."""
        if not self._has_age_limit:
            return [0.0 if found else None for found in self._prolong(entries, [0] * len(entries))]
        lives = [left / 1000 for left in self.client().ask([("PTTL", each) for each in entries])]
        return [self._ttl - left if 0 < left <= self._ttl else None for left in lives]

    def _prolong(self, entries: list[bytes], sooner: list[int]) -> list[int]:
        """Whether each is there. It is to last for the TTL, less so many milliseconds."""
        client, pairs = self.client(), zip(entries, sooner, strict=True)
        try:
            return client.ask([("PEXPIRE", entry, 1000 * self._ttl - by) for entry, by in pairs])
        except valkey.ResponseError:  # a store that takes no writes can still be read
            return client.ask([("EXISTS", entry) for entry in entries])

    def _unlink(self, entries: list[bytes]) -> int:
        with _refusals():
            return int(sum(self.client().ask([("UNLINK", entry) for entry in entries])))


def _send_values(node: Any, batch: list[_Value]) -> list[Any]:
    with borrowed(node) as connection:
        for entry, header, slot, life in batch:
            command = (b"SETEX", entry, b"%d" % life)
            words = b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in command)
            start = b"*4\r\n%b$%d\r\n%b" % (words, len(header) + len(slot), header)
            connection.send_packed_command([start, slot, b"\r\n"])
        replies = [reply_from(connection) for _ in batch]
        if any("Protocol error" in str(reply) for reply in replies):
            raise valkey.ConnectionError("the store hung up")
        return replies


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise OSError(errno.ENOSPC, "the store is full: set maxmemory-policy") from None
    except valkey.ResponseError as error:
        raise RefusedError(f"the store takes no writes: {error}") from None
