"""At an engine's start: finds the paths that are exact on its KV, and the fastest of them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvtier.engine.copiers.base import MAX_BATCH_PAGES, CopyError, Device, Path, describe
from kvtier.engine.copiers.copier import Routes
from kvtier.engine.copiers.trials import Speeds, Trials
from kvtier.engine.layout import Layout
from kvtier.settings.sizes import format_size

log = logging.getLogger(__name__)

_TRIAL_BYTES = 32 << 20  # a full batch of 8 KiB pages, and within what an engine leaves free
_ALL_SIZES_BYTES = 64 << 20  # so that many page sizes take no longer than two
_PAGEABLE_PAGES = 32
_MEBIBYTE = 1 << 20


class Choice(NamedTuple):
    loads: Routes
    stores: Routes
    summary: str


class _Result(NamedTuple):
    path: Path
    speeds: dict[int, Speeds]  # by page size


def self_test(device: Device, layout: Layout, wanted: str, deadline: float) -> Choice:
    """`wanted` is a path's name or "auto". With no exact path it raises `CopyError`."""
    if wanted not in ("auto", *device.paths):
        choices = " or ".join(("auto", *device.paths))
        raise CopyError(f"{device.name} has no {wanted} path: set copy_path to {choices}")
    sizes = sorted({pages.size for group in layout.groups for pages in group})
    if not sizes:
        return Choice({}, {}, "this shard holds no KV")
    faults: dict[str, str] = {}
    paths = _open_paths(device, wanted, faults)
    device.fence().wait()  # the engine may still be zeroing its KV
    results = []
    with (
        Trials(device, _trial_bytes(layout, len(sizes)), deadline) as trials,
        Trials(device, _MEBIBYTE, deadline, lock=False) as pageable,
    ):
        for path in paths:
            with _noting_fault(faults, path.name):
                if not path.needs_locked:
                    pageable.on_scratch(path, [min(sizes[0], pageable.size)], _PAGEABLE_PAGES)
                results.append(_examine(trials, path, layout, sizes))
    if not results or wanted in faults:
        details = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
        raise CopyError(f"no copy path is exact on {device.name} ({details}). Run kvtier doctor")
    return _choose(device, results, sizes, wanted)


def _open_paths(device: Device, wanted: str, faults: dict[str, str]) -> list[Path]:
    """All before any trial: after a hang, loading a kernel would wait for the hung copy."""
    paths = []
    for name in device.paths if wanted == "auto" else [wanted]:
        with _noting_fault(faults, name):
            paths.append(device.open(name))
    if wanted != "auto" and any(path.needs_locked for path in paths):
        with _noting_fault(faults, "plain"):  # for a part of the pool that is not page-locked
            paths.append(device.open("plain"))
    return paths


@contextmanager
def _noting_fault(faults: dict[str, str], path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a compiler or a binding may raise anything
        faults[path] = describe(error)
        log.warning("kvtier: the %s copy path is passed over: %s", path, faults[path])


def _trial_bytes(layout: Layout, page_sizes: int) -> int:
    whole_kv = max(layout.blocks) * max(layout.block_bytes)
    most = min(_TRIAL_BYTES, _ALL_SIZES_BYTES // page_sizes, whole_kv)
    return max(1, most // _MEBIBYTE) * _MEBIBYTE


def _examine(trials: Trials, path: Path, layout: Layout, sizes: list[int]) -> _Result:
    """Scratch memory comes first, so that a path that is broken never touches the KV."""
    pages = min(MAX_BATCH_PAGES, max(layout.blocks) * max(map(len, layout.groups)))
    speeds = {size: trials.on_scratch(path, [min(size, trials.size)], pages) for size in sizes}
    for layers, blocks in dict.fromkeys(zip(map(tuple, layout.groups), layout.blocks, strict=True)):
        if layers:
            trials.on_kv(path, layers, blocks)
    return _Result(path, speeds)


def _choose(device: Device, results: list[_Result], sizes: list[int], wanted: str) -> Choice:
    routes: dict[str, dict[int, list[Path]]] = {"load": {}, "store": {}}
    phrases = []
    for size in sizes:
        ways = []
        for direction, chosen in routes.items():
            speeds = {r.path: getattr(r.speeds[size], direction) for r in results}
            chosen[size] = _ranked(speeds, wanted)
            best = chosen[size][0]
            ways.append(f"{direction} by {best.name} at {format_size(speeds[best])}/s")
        phrases.append(f"{size:,}-byte pages {' and '.join(ways)}")
    summary = f"copies are exact on {device.name}: {'; '.join(phrases)}"
    return Choice(routes["load"], routes["store"], summary)


def _ranked(speeds: dict[Path, float], wanted: str) -> list[Path]:
    return sorted(speeds, key=lambda path: (path.name != wanted, -speeds[path] / path.handicap))
