"""The identity of weights, from their bytes: a name or a path may come to mean other weights."""

import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO

import xxhash

from kvtier.engine.identity.namespace import new_epoch
from kvtier.errors import UserError

log = logging.getLogger(__name__)

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".npz")
_READ_WHOLE_BYTES = 2 << 30
_SAMPLE_BYTES = 4096
_SAMPLES_PER_FILE = 4096  # where the tensors' places are unknown


def of_model(name: str, source: str, revision: str | None, cache: str | None) -> str:
    """`source` is a path, or a Hub repository that has been downloaded."""
    try:
        files = files_of(source, revision, cache)
        digest = identity(files)
        if not changed_since_start(files):
            return digest
    except (OSError, ValueError):
        raise UserError(
            f"kvtier cannot read the weights of {name!r} to tell them from others. "
            "Set weights_id to a name that changes whenever the weights do."
        ) from None
    log.warning("kvtier: the weights changed during start-up, so this engine shares no KV")
    return new_epoch()


def of_reloaded(source: str, whole_bytes: int, since: float) -> str | None:
    """Of files that were loaded over a model's weights, if they surely replaced all of them.

    Not of a Hub repository: an engine may keep the revision that it started with.
    """
    try:
        files = weight_files(Path(source))
        digest = identity(files)
        if files and size_of(files) == whole_bytes and not _changed_since(files, since):
            return digest
    except (OSError, ValueError):
        pass
    return None


def files_of(source: str, revision: str | None, cache: str | None) -> list[Path]:
    place = Path(source)
    files = weight_files(place if place.exists() else hub_folder(str(place), revision, cache))
    if not files:
        raise FileNotFoundError(place)
    return files


def size_of(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def hub_folder(name: str, revision: str | None, cache: str | None) -> Path:
    """Where a Hub repository has been downloaded to. It asks no server."""
    from huggingface_hub import try_to_load_from_cache

    for marker in ("config.json", "params.json", "adapter_config.json"):
        for folder in (cache, None):
            path = try_to_load_from_cache(name, marker, folder, revision)
            if isinstance(path, str) and weight_files(Path(path).parent):
                return Path(path).parent
    raise FileNotFoundError(name)


def weight_files(place: Path) -> list[Path]:
    if place.is_file():
        return [place]
    return sorted(path for path in place.glob("*") if path.suffix in _SUFFIXES and path.is_file())


def identity(files: list[Path]) -> str:
    whole = size_of(files) <= _READ_WHOLE_BYTES
    digest = xxhash.xxh3_128()
    for path in files:
        size = path.stat().st_size
        hub_hash = "" if whole else _hub_hash(path)
        digest.update(os.fsencode(f"{path.name}:{size}:{hub_hash}"))
        with path.open("rb", buffering=0) as file:
            if whole:
                while block := file.read(1 << 24):
                    digest.update(block)
            else:
                for offset in _sample_offsets(file, size):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def changed_since_start(files: list[Path]) -> bool:
    """If so, the engine may have loaded other bytes than those that are there now."""
    return _changed_since(files, _process_started())


def replaced_since_start(files: list[Path]) -> bool:
    """Also by older files, as a new link, `mv` or `rsync -a` does it. A `chmod` looks the same."""
    started, now = _process_started(), time.time()
    for file in (each.absolute() for each in files if not _hub_hash(each)):
        for path in {file, *file.parents, file.resolve(), *file.resolve().parents}:
            status = path.lstat()
            has_new_entry = S_ISDIR(status.st_mode) and status.st_ctime_ns == status.st_mtime_ns
            if started < status.st_ctime <= now and not has_new_entry:
                return True
    return False


def _process_started() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + ticks / os.sysconf("SC_CLK_TCK")


def _changed_since(files: list[Path], started: float) -> bool:
    now = time.time()
    return any(started < path.stat().st_mtime <= now for path in files if not _hub_hash(path))


def _hub_hash(path: Path) -> str:
    """The Hugging Face cache names each file by its hash."""
    target = path.resolve()
    return target.name if target.parent.name == "blobs" else ""


def _sample_offsets(file: BinaryIO, size: int) -> Iterator[int]:
    """The start, middle and end of every tensor in a safetensors file; else an even spread."""
    try:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes if header_bytes < min(size, 1 << 27) else 0))
        header.pop("__metadata__", None)
        spans = sorted(tensor["data_offsets"] for tensor in header.values())
    except (ValueError, LookupError, TypeError, AttributeError):
        yield from range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE))
        return
    for start, end in spans:
        for offset in (start, (start + end) // 2, max(start, end - _SAMPLE_BYTES)):
            yield 8 + header_bytes + offset
