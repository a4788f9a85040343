"""The identity of LoRA adapters. vLLM's hashes cover their names and paths but not their bytes."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.vllm import weights

log = logging.getLogger(__name__)

_REMEMBERED = 65536


class _Seen(NamedTuple):
    stamps: list[tuple[int, int, int]]
    identity: bytes | None


class Reading(NamedTuple):
    result: Future[bytes | None]
    deadline: float

    @property
    def pending(self) -> bool:
        return not self.result.done() and time.monotonic() < self.deadline

    @property
    def identity(self) -> bytes | None:
        """None if it is not known which bytes the workers use."""
        return self.result.result() if self.result.done() else None


class Adapters:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reader = ThreadPoolExecutor(1, "kvtier-lora")
        self._seen: dict[tuple[int, str], _Seen] = {}

    def identify(self, lora: Any) -> Reading:
        result = self._reader.submit(self._identify, lora.lora_int_id, lora.lora_path)
        return Reading(result, time.monotonic() + self._timeout)

    def _identify(self, number: int, path: str) -> bytes | None:
        try:
            files = _files(path)
            stamps = [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, files)]
            seen = self._seen.get((number, path))
            if seen is None and files and len(self._seen) < _REMEMBERED:
                seen = self._seen[number, path] = _Seen(stamps, _identity(files))
        except (OSError, ValueError):
            return None
        if seen and seen.identity and seen.stamps != stamps:
            # Workers keep the old bytes until they happen to load the adapter again.
            log.warning("kvtier: %r changed while loaded. Load it anew to cache its KV.", path)
            seen = self._seen[number, path] = _Seen(stamps, None)
        return seen and seen.identity


def _identity(files: list[Path]) -> bytes:
    return (
        os.urandom(16) if weights.changed_since_start(files) else weights.identity(files).encode()
    )


def _files(path: str) -> list[Path]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        folder = weights.hub_folder(path, None, None)
    found = weights.weight_files(folder)
    return found and [*found, folder / "adapter_config.json"]
