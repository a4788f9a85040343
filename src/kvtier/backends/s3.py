"""An S3 bucket as the remote tier."""

import ctypes
import functools
import math
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray
from obstore.store import S3Store

from kvtier.backends.aws_keys import ProfileKeys
from kvtier.backends.base import RemoteBackend
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, is_intact
from kvtier.backends.remote import url_options
from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.core.tiers.lower import search_seconds
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.protocol.keys import KEY_BYTES, TENANT_BYTES
from kvtier.settings import without_credentials

_OPTIONS = ("endpoint", "region")
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_FOLDER = f"kvtier-v{FORMAT}"
_OURS = re.compile(rf"{_FOLDER}/([0-9a-f]{{{2 * TENANT_BYTES}}}/)?[0-9a-f]{{{2 * KEY_BYTES}}}")
_PARALLEL_REQUESTS = 64
_STREAM_BYTES = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class S3(RemoteBackend):
    def __init__(self, url: str, timeout: float, max_age: float | None = None) -> None:
        parts = urlsplit(url)
        config: dict[str, Any] = url_options(url, _OPTIONS)
        if parts.username or parts.password:
            raise UserError(
                "Give S3 keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, not the URL"
            )
        self.name = without_credentials(url)
        self._profile = _profile_keys()
        if self._profile is not None:
            config["credential_provider"] = self._profile
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        if endpoint := config.get("endpoint") or next(filter(None, map(os.getenv, variables)), ""):
            if not endpoint.startswith(("http://", "https://")):
                raise UserError("The S3 endpoint must begin with https:// or http://")
            config["endpoint"] = endpoint
        try:
            self.bucket = S3Store(
                parts.netloc,
                prefix=parts.path.strip("/") or None,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(seconds=4 * timeout),
                    "connect_timeout": timedelta(seconds=min(timeout, 1.0)),
                },
                retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=timeout)},
                **config,
            )
        except Exception as error:
            raise UserError(f"Cannot use {self.name!r}: {self.describe(error)}") from None
        _keep_freed_buffers()
        self._max_age = max_age or math.inf
        # A listing tells only when an object was written. So only chunks that are at most this old
        # are written, and each is taken to have been so.
        self._head_start = max(max_age / SWEEPS_PER_LIMIT, min(2.0, max_age / 4)) if max_age else 0
        self._search_seconds = search_seconds(timeout)
        self._lookups = ThreadPoolExecutor(_PARALLEL_REQUESTS, "kvtier-s3-head")
        self._uploads = ThreadPoolExecutor(_PARALLEL_REQUESTS // 4, "kvtier-s3-put")

    def describe(self, error: Exception) -> str:
        if self._profile is None:
            self.secrets = tuple(os.getenv(variable, "") for variable in _KEY_VARIABLES)
        else:
            self.secrets = self._profile.secrets
        return super().describe(error)

    def check(self) -> None:
        next(iter(self.bucket.list(_FOLDER, chunk_size=1)), None)  # raises without a bucket

    def probe(
        self, rows: list[list[bytes]], essential: int, tenant: bytes = b""
    ) -> dict[bytes, float]:
        """S3 has no batch lookup. One wave of requests settles a cold prompt.

        A long prefix is cut short before the deadline, so that it is not taken for an outage.
        """
        found: dict[bytes, float] = {}
        start, width, deadline = 0, 2, time.monotonic() + self._search_seconds
        while wave := rows[start : start + width]:
            keys = list(chain.from_iterable(wave))
            ages = self._lookups.map(functools.partial(self._age, tenant=tenant), keys)
            found |= {key: age for key, age in zip(keys, ages, strict=True) if age is not None}
            whole = all(found.keys() >= set(row[:essential]) for row in wave)
            if not whole or time.monotonic() > deadline:
                break
            start, width = start + width, max(1, _PARALLEL_REQUESTS // len(wave[0]))
        return found

    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        try:
            response = self.bucket.get(path_of(ref.key, ref.tenant))
        except FileNotFoundError:
            return Outcome.MISSING
        if response.meta["size"] != HEADER_BYTES + ref.size:
            return Outcome.CORRUPT
        slot, header, filled = pool[ref.offset : ref.offset + ref.size], b"", 0
        target = _array(slot)
        for received in response.stream(min_chunk_size=_STREAM_BYTES):
            piece, lacking = memoryview(received), HEADER_BYTES - len(header)
            header, piece = header + piece[:lacking], piece[lacking:]
            target[filled : filled + len(piece)] = _array(piece)
            filled += len(piece)
        whole = filled == ref.size
        return Outcome.OK if whole and is_intact(header, ref.key, slot) else Outcome.CORRUPT

    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        if stored:
            earliest = time.time() - self._head_start
            refs = [ref for ref, date in zip(refs, stored, strict=True) if date >= earliest]

        def upload(ref: ChunkRef) -> None:
            if self._age(ref.key, ref.tenant) is None:
                slot = pool[ref.offset : ref.offset + ref.size]
                value = np.concatenate([_array(header_for(ref.key, slot)), _array(slot)])
                self.bucket.put(path_of(ref.key, ref.tenant), value.data, use_multipart=False)

        # The slots are reused once this returns, so all uploads end before an error is raised.
        errors = [future.exception() for future in [self._uploads.submit(upload, b) for b in refs]]
        for error in filter(None, errors):
            raise error

    def delete(self, refs: list[ChunkRef]) -> None:
        self.bucket.delete([path_of(ref.key, ref.tenant) for ref in refs])

    def wipe(self) -> None:
        self._delete_within(_FOLDER)

    def erase(self, tenant: bytes) -> int:
        return self._delete_within(f"{_FOLDER}/{tenant.hex()}")

    def expire(self, seconds: float) -> None:
        self._delete_within(_FOLDER, time.time() + seconds + self._head_start - self._max_age)

    def _delete_within(self, folder: str, before: float = math.inf) -> int:
        deleted = 0
        for page in self.bucket.list(folder, chunk_size=1000):
            old = [entry["path"] for entry in page if entry["last_modified"].timestamp() < before]
            if paths := list(filter(_OURS.fullmatch, old)):
                self.bucket.delete(paths)
                deleted += len(paths)
        return deleted

    def _age(self, key: bytes, tenant: bytes) -> float | None:
        try:
            written = self.bucket.head(path_of(key, tenant))["last_modified"]
        except FileNotFoundError:
            return None
        age = self._head_start + max(0.0, time.time() - written.timestamp())
        return age if age < self._max_age else None


def path_of(key: bytes, tenant: bytes = b"") -> str:
    return f"{_FOLDER}/{tenant.hex()}/{key.hex()}" if tenant else f"{_FOLDER}/{key.hex()}"


def _array(data: bytes | memoryview) -> NDArray[np.uint8]:
    """numpy copies without the GIL, which the server's loop and the other transfers need."""
    return np.frombuffer(data, np.uint8)


def _keep_freed_buffers() -> None:
    """The client allocates for each piece. glibc would unmap these, and fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 * _STREAM_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 16 * _STREAM_BYTES)


def _profile_keys() -> ProfileKeys | None:
    """None leaves it to obstore, which takes the variables' keys, or else asks for a role."""
    if os.getenv("AWS_ACCESS_KEY_ID"):
        return None
    keys = ProfileKeys()
    return keys if keys.exist() else None
