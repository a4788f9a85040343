"""An S3 bucket as the remote tier."""

import ctypes
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray
from obstore.exceptions import BaseError
from obstore.store import S3Store

from kvtier.backends.aws_keys import ProfileKeys, profile_setting
from kvtier.backends.base import RefusedError, RemoteBackend
from kvtier.backends.names import KEY_PATTERN, TENANT_PATTERN, entry_name
from kvtier.backends.record import FORMAT, HEADER_BYTES, header_for, payload_of, verify
from kvtier.backends.threads import run_all
from kvtier.backends.urls import url_options
from kvtier.backends.waves import Waves
from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.core.tiers.ops import ChunkRef, Outcome
from kvtier.errors import UserError
from kvtier.settings import without_credentials

_OPTIONS = ("endpoint", "region")
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
_FOLDER = f"kvtier-v{FORMAT}"
_OURS = re.compile(f"{_FOLDER}/({TENANT_PATTERN}/)?{KEY_PATTERN}")
_UPLOADS = 16
# All retries together take less than a lookup may.
_RETRIES = 3
_BACKOFF = {
    "init_backoff": timedelta(milliseconds=25),
    "max_backoff": timedelta(milliseconds=150),
    "base": 2,
}
_BUSY = re.compile(r"status code: (429|5\d\d)")
_ANY_STATUS = re.compile(r"status code: [45]\d\d|AccessDenied")
_STREAM_BYTES = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def _refusals(statuses: re.Pattern[str]) -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        if statuses.search(str(error)):
            raise RefusedError(str(error)) from None
        raise


class S3(RemoteBackend):
    has_unlabelled = True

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
        endpoint = config.pop("endpoint", "") or _first_set(_ENDPOINT_VARIABLES)
        endpoint = endpoint or profile_setting("endpoint_url")
        if endpoint and not endpoint.startswith(("http://", "https://")):
            raise UserError("The S3 endpoint must begin with https:// or http://")
        region = config.get("region") or _first_set(_REGION_VARIABLES) or profile_setting("region")
        if region:
            config["region"] = region
        try:
            self.bucket = _with_endpoint(
                endpoint,
                bucket=parts.netloc,
                prefix=parts.path.strip("/") or None,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(seconds=4 * timeout),
                    "connect_timeout": timedelta(seconds=min(timeout, 1.0)),
                },
                retry_config={
                    "max_retries": _RETRIES,
                    "backoff": _BACKOFF,
                    "retry_timeout": timedelta(seconds=timeout),
                },
                **config,
            )
        except Exception as error:
            raise UserError(f"Cannot use {self.name!r}: {self.describe(error)}") from None
        _keep_freed_buffers()
        self._max_age = max_age or math.inf
        # A listing tells only when an object was written. So only chunks that are at most this old
        # are written, and each is taken to have been so.
        self._age_at_write = (
            max(max_age / SWEEPS_PER_LIMIT, min(2.0, max_age / 4)) if max_age else 0
        )
        self._waves = Waves(timeout)
        self._uploads = ThreadPoolExecutor(_UPLOADS, "kvtier-s3-put")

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
        """A key that it will not answer for is a gap, unless it answers for none."""
        refusals, answers = [], []

        def age_of(key: bytes) -> float | None:
            try:
                with _refusals(_BUSY):
                    age = self._age(key, tenant)
            except RefusedError as error:
                refusals.append(error)
                return None
            answers.append(age)
            return age

        found = self._waves.probe(rows, essential, age_of)
        if refusals and not answers:
            raise refusals[0]
        return found

    def renew(self, rows: list[list[ChunkRef]]) -> set[bytes]:
        """Objects cannot be renewed. A lifecycle rule takes the head first, so that is checked."""
        head = rows[-1][0]
        with _refusals(_BUSY):
            has_gone = self._age(head.key, head.tenant) is None
        return {ref.key for row in rows for ref in row} if has_gone else set()

    @_refusals(_BUSY)
    def read(self, ref: ChunkRef, pool: memoryview) -> Outcome:
        try:
            response = self.bucket.get(path_of(ref.key, ref.tenant))
        except FileNotFoundError:
            return Outcome.MISSING
        if response.meta["size"] != HEADER_BYTES + ref.size:
            return Outcome.CORRUPT
        slot, header, filled = payload_of(ref, pool), b"", 0
        target = _array(slot)
        for received in response.stream(min_chunk_size=_STREAM_BYTES):
            piece, lacking = memoryview(received), HEADER_BYTES - len(header)
            header, piece = header + piece[:lacking], piece[lacking:]
            target[filled : filled + len(piece)] = _array(piece)
            filled += len(piece)
        return verify(header, ref.key, slot) if filled == ref.size else Outcome.CORRUPT

    @_refusals(_ANY_STATUS)
    def write(self, refs: list[ChunkRef], pool: memoryview, stored: Sequence[float] = ()) -> None:
        if stored:
            earliest = time.time() - self._age_at_write
            refs = [ref for ref, date in zip(refs, stored, strict=True) if date >= earliest]

        def upload(ref: ChunkRef) -> None:
            if self._age(ref.key, ref.tenant) is None:
                slot = payload_of(ref, pool)
                value = np.concatenate([_array(header_for(ref.key, slot)), _array(slot)])
                self.bucket.put(path_of(ref.key, ref.tenant), value.data, use_multipart=False)

        run_all(self._uploads, upload, refs)

    @_refusals(_ANY_STATUS)
    def delete(self, refs: list[ChunkRef]) -> None:
        self.bucket.delete([path_of(ref.key, ref.tenant) for ref in refs])

    def wipe(self) -> None:
        self._delete_within(_FOLDER)

    def erase(self, tenant: bytes) -> int:
        return self._delete_within(f"{_FOLDER}/{tenant.hex()}")

    def expire(self, seconds: float) -> None:
        self._delete_within(_FOLDER, time.time() + seconds + self._age_at_write - self._max_age)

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
        age = self._age_at_write + max(0.0, time.time() - written.timestamp())
        return age if age < self._max_age else None


def path_of(key: bytes, tenant: bytes = b"") -> str:
    return f"{_FOLDER}/{entry_name(key, tenant, '/')}"


def _array(data: bytes | memoryview) -> NDArray[np.uint8]:
    """numpy copies without the GIL, which the server's loop and the other transfers need."""
    return np.frombuffer(data, np.uint8)


def _keep_freed_buffers() -> None:
    """The client allocates for each piece. glibc would unmap these, and fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 * _STREAM_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 16 * _STREAM_BYTES)


def _with_endpoint(endpoint: str, **arguments: Any) -> S3Store:
    """obstore would put this variable before the endpoint that it is given."""
    if endpoint:
        arguments["endpoint"] = endpoint
    shadowed = os.environ.pop(_ENDPOINT_VARIABLES[0], None)
    try:
        return S3Store(**arguments)
    finally:
        if shadowed is not None:
            os.environ[_ENDPOINT_VARIABLES[0]] = shadowed


def _first_set(variables: Sequence[str]) -> str:
    return next(filter(None, map(os.getenv, variables)), "")


def _profile_keys() -> ProfileKeys | None:
    """None leaves it to obstore, which takes the variables' keys, or else asks for a role."""
    if os.getenv("AWS_ACCESS_KEY_ID"):
        return None
    keys = ProfileKeys()
    return keys if keys.exist() else None
