"""The identity of LoRA adapters. An engine's hashes cover their names but not their bytes."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kvtier.engine.identity import weights

log = logging.getLogger(__name__)

_REMEMBERED = 65536


class _Seen(NamedTuple):
    stamps: list[tuple[int, int, int]]
    digest: bytes | None


class AdapterIdentity(NamedTuple):
    reading: Future[bytes | None]
    deadline: float

    @property
    def pending(self) -> bool:
        return not self.reading.done() and time.monotonic() < self.deadline

    @property
    def digest(self) -> bytes | None:
        """None if it is not known which bytes the workers use."""
        return self.reading.result() if self.reading.done() else None


class Adapters:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reader = ThreadPoolExecutor(1, "kvtier-lora")
        self._seen: dict[tuple[int | str, str], _Seen] = {}

    def identify(self, number: int | str, path: str) -> AdapterIdentity:
        reading = self._reader.submit(self._identify, number, path)
        return AdapterIdentity(reading, time.monotonic() + self._timeout)

    def _identify(self, number: int | str, path: str) -> bytes | None:
        try:
            files = _files(path)
            stamps = [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, files)]
            seen = self._seen.get((number, path))
            if seen is None and files and len(self._seen) < _REMEMBERED:
                seen = self._seen[number, path] = _Seen(stamps, _digest(files))
        except (OSError, ValueError):
            return None
        if seen and seen.digest and seen.stamps != stamps:
            # Workers keep the old bytes until they happen to load the adapter again.
            log.warning("kvtier: %r changed while loaded. Load it anew to cache its KV.", path)
            seen = self._seen[number, path] = _Seen(stamps, None)
        return seen.digest if seen else None


def _digest(files: list[Path]) -> bytes:
    """The engine may have loaded it long before its first request."""
    if weights.changed_since_start(files) or weights.replaced_since_start(files):
        return os.urandom(16)
    return weights.identity(files).encode()


def _files(path: str) -> list[Path]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        folder = weights.hub_folder(path, None, None)
    files = weights.weight_files(folder)
    if not files:
        return []
    return [*files, folder / "adapter_config.json"]
