"""Valkey or Redis as the remote tier, alone or as a cluster."""

import errno
import re
import threading
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import valkey
from valkey.backoff import NoBackoff
from valkey.retry import Retry

from kvtier.cache.io import Blob, Outcome
from kvtier.errors import UserError
from kvtier.keys import KEY_BYTES
from kvtier.settings import suggest, without_credentials
from kvtier.tiers.backend import RemoteBackend
from kvtier.tiers.header import FORMAT, HEADER_BYTES, header_for, is_intact

_OPTIONS = ("prefix", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_SCAN_KEYS = 1000


class Valkey(RemoteBackend):
    def __init__(self, url: str, ttl: float, timeout: float) -> None:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query))
        for option in options.keys() - _OPTIONS:
            nearest = suggest(option, _OPTIONS)
            raise UserError(f"Unknown option {option!r} in the remote URL: is it {nearest!r}?")
        if not re.fullmatch(r"/?\d*", parts.path):
            raise UserError(
                "A Valkey URL's path is a database number. For a prefix add ?prefix=NAME"
            )
        self.name = without_credentials(url)
        self.secrets = (parts.password or "", unquote(parts.password or ""))
        self._prefix = f"{options.pop('prefix', 'kvtier')}:v{FORMAT}:"
        netloc = parts.netloc if parts.port else f"{parts.netloc}:6379"
        self._url = parts._replace(netloc=netloc, query=urlencode(options)).geturl()
        self._ttl = max(1, round(ttl))
        self._timeout = timeout
        self._connected: Any = None
        self._connecting = threading.Lock()

    def probe(self, rows: list[list[bytes]], essential: int) -> set[bytes]:
        keys = list(chain.from_iterable(rows))
        if not keys:
            self._reconnect()
        return {key for key, exists in zip(keys, self._refresh(keys), strict=True) if exists}

    def read(self, blob: Blob, pool: memoryview) -> Outcome:
        try:
            value = self._client().get(self._entry(blob.key))
        except valkey.ResponseError as error:
            if "WRONGTYPE" in str(error):
                return Outcome.CORRUPT
            raise
        if value is None:
            return Outcome.MISSING
        if len(value) != HEADER_BYTES + blob.size:
            return Outcome.CORRUPT
        slot = pool[blob.offset : blob.offset + blob.size]
        slot[:] = memoryview(value)[HEADER_BYTES:]
        return Outcome.OK if is_intact(value[:HEADER_BYTES], blob.key, slot) else Outcome.CORRUPT

    def write(self, blobs: list[Blob], pool: memoryview) -> None:
        pipeline = self._client().pipeline(transaction=False)
        for blob, exists in zip(blobs, self._refresh([blob.key for blob in blobs]), strict=True):
            if not exists:
                slot = pool[blob.offset : blob.offset + blob.size]
                pipeline.set(self._entry(blob.key), header_for(blob.key, slot) + slot, ex=self._ttl)
        try:
            pipeline.execute()
        except valkey.exceptions.OutOfMemoryError:
            # The client's own message quotes the command, and with it KV.
            raise OSError(errno.ENOSPC, "the store is full: set maxmemory-policy") from None
        except valkey.ResponseError as error:
            raise OSError(errno.EIO, str(error).rpartition("caused error: ")[2]) from None

    def delete(self, blobs: list[Blob]) -> None:
        self._unlink([self._entry(blob.key) for blob in blobs])

    def wipe(self) -> None:
        pattern = re.sub(r"([\\*?\[\]])", r"\\\1", self._prefix) + "?" * (2 * KEY_BYTES)
        batch = []
        for entry in self._client().scan_iter(match=pattern, count=_SCAN_KEYS):
            batch.append(entry)
            if len(batch) == _SCAN_KEYS:
                self._unlink(batch)
                batch = []
        self._unlink(batch)

    def _entry(self, key: bytes) -> str:
        return self._prefix + key.hex()

    def _refresh(self, keys: list[bytes]) -> list[Any]:
        """Whether each key exists, in one round trip a node. Asking renews its expiry."""
        pipeline = self._client().pipeline(transaction=False)
        for key in keys:
            pipeline.expire(self._entry(key), self._ttl)
        return list(pipeline.execute())

    def _unlink(self, entries: list[str]) -> None:
        pipeline = self._client().pipeline(transaction=False)
        for entry in entries:
            pipeline.unlink(entry)
        pipeline.execute()

    def _reconnect(self) -> None:
        """After an outage the store may be another one, or a cluster with other nodes."""
        self._connected = None
        client = self._client()
        cluster = isinstance(client, valkey.ValkeyCluster)
        client.ping(**{"target_nodes": valkey.ValkeyCluster.PRIMARIES} if cluster else {})

    def _client(self) -> Any:
        if (client := self._connected) is not None:
            return client
        with self._connecting:
            options: dict[str, Any] = {
                "socket_timeout": self._timeout,
                "socket_connect_timeout": min(self._timeout, 1.0),
            }
            # One retry replaces a pooled connection that the store has closed meanwhile.
            retry = {"retry": Retry(NoBackoff(), 1), "retry_on_error": [valkey.ConnectionError]}  # type: ignore[no-untyped-call]
            client = valkey.Valkey.from_url(self._url, **options, **retry)
            if client.info("cluster").get("cluster_enabled"):  # type: ignore[union-attr]
                client.close()
                client = valkey.ValkeyCluster.from_url(self._url, **options)
            self._connected = client
            return client
