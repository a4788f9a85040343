"""Valkey or Redis as the remote tier, alone or as a cluster."""

import errno
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

import valkey
from valkey.exceptions import AskError, OutOfMemoryError

from kvtier.backends.base import RemoteBackend
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, is_intact
from kvtier.backends.remote import url_options
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.protocol.keys import KEY_BYTES, TENANT_BYTES
from kvtier.settings import without_credentials

_OPTIONS = ("prefix", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_SCAN_KEYS = 1000
_OURS = re.compile(b"([0-9a-f]{%d}:)?[0-9a-f]{%d}" % (2 * TENANT_BYTES, 2 * KEY_BYTES))


class _Value(NamedTuple):
    entry: bytes
    header: bytes
    slot: memoryview
    seconds: int  # until it expires


class Valkey(RemoteBackend):
    """The client connects and routes. Chunks bypass its buffers, which copy with the GIL held."""

    def __init__(self, url: str, ttl: float, timeout: float, max_age: float | None = None) -> None:
        parts, options = urlsplit(url), url_options(url, _OPTIONS)
        if not re.fullmatch(r"/?\d*", parts.path):
            raise UserError(
                "A Valkey URL's path is a database number. For a prefix add ?prefix=NAME"
            )
        self._tls = parts.scheme in ("valkeys", "rediss")
        if options.keys() - {"prefix"} and not self._tls:
            raise UserError("The ssl_ options need TLS: begin the remote URL with valkeys://")
        self.name = without_credentials(url)
        self.secrets = (parts.password or "", unquote(parts.password or ""))
        self._prefix = f"{options.pop('prefix', 'kvtier')}:v{FORMAT}:"
        netloc = parts.netloc if parts.port else f"{parts.netloc.removesuffix(':')}:6379"
        # The scheme is dropped because it would override our connection class.
        self._url = f"valkey://{netloc}{parts.path}?{urlencode(options)}"
        self._ttl = max(1, int(max_age) if max_age else round(ttl))
        self._has_age_limit = max_age is not None
        self._timeout = timeout
        self._connected: Any = None
        self._connecting = threading.Lock()

    def check(self) -> None:
        """After an outage the store may be another one, or a cluster with other nodes."""
        self._connected = None
        client = self.client()
        if isinstance(client, valkey.ValkeyCluster):
            client.ping(target_nodes=valkey.ValkeyCluster.PRIMARIES)

    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes = b""
    ) -> dict[bytes, float]:
        keys = list(chain.from_iterable(rows))
        ages = self._ages([self.entry(key, tenant) for key in keys])
        return {key: age for key, age in zip(keys, ages, strict=True) if age is not None}

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        client, entry = self.client(), self.entry(ref.key, ref.tenant)
        slot = pool[ref.offset : ref.offset + ref.size]
        with _borrowed(_node_of(client, entry)) as connection:
            connection.send_command("GET", entry)
            with connection._sock.makefile("rb") as reply:
                if reply.readline(32) == b"$%d\r\n" % (HEADER_BYTES + ref.size):
                    header = reply.read(HEADER_BYTES)
                    if reply.readinto(slot) < ref.size or reply.read(2) != b"\r\n":
                        raise ConnectionResetError("the store hung up within a value")
                    return Outcome.OK if is_intact(header, ref.key, slot) else Outcome.CORRUPT
            connection.disconnect()  # the rest of the reply is unread
        return self._read_slowly(entry, ref.key, slot)

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        client = self.client()
        by_node: dict[Any, list[_Value]] = {}
        entries = [self.entry(ref.key, ref.tenant) for ref in refs]
        for ref, entry, age, date in zip_longest(refs, entries, self._ages(entries), stored):
            life = int(self._ttl - max(0, time.time() - date if date else 0))
            if age is None and life > 0:
                slot = pool[ref.offset : ref.offset + ref.size]
                batch = by_node.setdefault(_node_of(client, entry), [])
                batch.append(_Value(entry, header_for(ref.key, slot), slot, life))
        try:
            for node, batch in by_node.items():
                self._write_batch(node, batch)
        except OutOfMemoryError:
            raise OSError(errno.ENOSPC, "the store is full: set maxmemory-policy") from None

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

    def client(self) -> Any:
        with self._connecting:
            client = self._connected
            if client is None:
                client = self._connected = self._connect()
            return client

    def entry(self, key: bytes, tenant: bytes = b"") -> bytes:
        owner = f"{tenant.hex()}:" if tenant else ""
        return (self._prefix + owner + key.hex()).encode()

    def _scan(self, start: str) -> Iterator[list[bytes]]:
        """Batches of our entries whose names go on like this after the prefix."""
        pattern = re.sub(r"([\\*?\[\]])", r"\\\1", self._prefix) + f"{start}*"
        length = len(self._prefix.encode())
        names = self.client().scan_iter(match=pattern, count=_SCAN_KEYS)
        ours = (name for name in names if _OURS.fullmatch(name, length))
        while entries := list(islice(ours, _SCAN_KEYS)):
            yield entries

    def _read_slowly(self, entry: bytes, key: bytes, slot: memoryview) -> Outcome:
        """For all that is unusual: a redirection, an error, no value, or one of another size."""
        client = self.client()
        try:
            size = client.strlen(entry)
        except valkey.ResponseError as error:
            if "WRONGTYPE" in str(error):
                return Outcome.CORRUPT
            raise
        if size != HEADER_BYTES + len(slot):
            return Outcome.CORRUPT if client.exists(entry) else Outcome.MISSING
        value = memoryview(client.get(entry) or b"")
        if len(value) != size:
            return Outcome.MISSING
        slot[:] = value[HEADER_BYTES:]
        return Outcome.OK if is_intact(bytes(value[:HEADER_BYTES]), key, slot) else Outcome.CORRUPT

    def _write_batch(self, node: Any, batch: list[_Value]) -> None:
        with _borrowed(node) as connection:
            for entry, header, slot, life in batch:
                command = (b"SETEX", entry, b"%d" % life)
                words = b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in command)
                start = b"*4\r\n%b$%d\r\n%b" % (words, len(header) + len(slot), header)
                connection.send_packed_command([start, slot, b"\r\n"])
            for entry, header, slot, life in batch:
                try:
                    connection.read_response()
                except AskError:  # MOVED too: the cluster is resharding
                    self.client().set(entry, header + slot, ex=life)

    def _ages(self, entries: list[bytes]) -> list[float | None]:
        """In one round trip; None if it is absent. Without an age limit, asking renews it."""
        pipeline = self.client().pipeline(transaction=False)
        if not self._has_age_limit:
            for entry in entries:
                pipeline.expire(entry, self._ttl)
            return [0.0 if exists else None for exists in pipeline.execute()]
        for entry in entries:
            pipeline.pttl(entry)
        lives = [milliseconds / 1000 for milliseconds in pipeline.execute()]
        return [self._ttl - left if 0 < left <= self._ttl else None for left in lives]

    def _unlink(self, entries: list[bytes]) -> int:
        pipeline = self.client().pipeline(transaction=False)
        for entry in entries:
            pipeline.unlink(entry)
        return int(sum(pipeline.execute()))

    def _connect(self) -> Any:
        options: dict[str, Any] = {
            "connection_class": _CheckedTls if self._tls else valkey.Connection,
            "socket_timeout": self._timeout,
            "socket_connect_timeout": min(self._timeout, 1.0),
        }
        client: Any = valkey.Valkey.from_url(self._url, **options)
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        return valkey.ValkeyCluster(url=self._url, cluster_error_retry_attempts=1, **options)


class _CheckedTls(valkey.SSLConnection):
    """By default the client accepts a valid certificate for any host, and a cluster's always."""

    def __init__(self, **options: Any) -> None:
        options["ssl_check_hostname"] = options.get("ssl_cert_reqs", "required") == "required"
        super().__init__(**options)  # type: ignore[no-untyped-call]


def _node_of(client: Any, entry: bytes) -> Any:
    if isinstance(client, valkey.ValkeyCluster):
        return client.get_valkey_connection(client.get_node_from_key(entry))  # type: ignore[no-untyped-call]
    return client


@contextmanager
def _borrowed(node: Any) -> Iterator[Any]:
    connection = node.connection_pool.get_connection("")
    try:
        yield connection
    except BaseException:
        connection.disconnect()  # it may have replies unread
        raise
    finally:
        node.connection_pool.release(connection)
