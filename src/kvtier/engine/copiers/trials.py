"""Round trips of one path, checked byte by byte against the device's own reads and writes."""

import contextlib
import functools
import mmap
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvtier.engine.copiers.base import Bytes, CopyError, Device, Path, describe
from kvtier.engine.copiers.copier import Copier
from kvtier.engine.layout import Addresses, Copies, Layout, Pages
from kvtier.engine.transfer import ChunkCopy
from kvtier.protocol.mapping import map_pool

# For checks without a model. The mixed ones are DeepSeek V3.2's.
PAGE_SIZES = {"8 KiB": (8192,), "64 KiB": (65536,), "mixed": (41984, 8448)}

_MARGIN_BYTES = mmap.PAGESIZE  # beside the pages, to show a copy that goes too far
_HARMLESS_BITS = 0x0F  # such bytes make small, finite numbers in every float format
_TIMED_RUNS = 3
_RANDOM = np.random.default_rng()


class Speeds(NamedTuple):
    """In bytes per second."""

    load: float
    store: float


class _Scratch:
    """Memory on the device, and on the host of the pool's kind."""

    def __init__(self, device: Device, size: int, lock: bool) -> None:
        size += 2 * _MARGIN_BYTES
        self.on_device = device.allocate(size)
        mapping, self.address = map_pool(-1, size)
        self.host: Bytes = np.frombuffer(mapping, np.uint8)
        self.locking = threading.Lock()
        self.unlocked = "" if lock else "nobody asked for it"  # why it is not page-locked
        try:
            if lock:
                device.lock(self.address, size)
        except CopyError as error:
            self.unlocked = str(error)

    def is_locked(self, addresses: Addresses) -> NDArray[np.bool_]:
        return np.full(len(addresses), not self.unlocked)


class _Image:
    """Ranges of the device's memory, as one array."""

    def __init__(self, device: Device, ranges: Sequence[range]) -> None:
        self._device = device
        self._ranges: list[range] = []
        for each in sorted(ranges, key=lambda each: each.start):
            # Ranges that only touch may be two allocations, which no one copy can span.
            if self._ranges and each.start < self._ranges[-1].stop:
                last = self._ranges.pop()
                each = range(last.start, max(last.stop, each.stop))
            self._ranges.append(each)
        self._offsets = np.cumsum([0, *map(len, self._ranges)])
        self.size = int(self._offsets[-1])

    def offsets_of(self, addresses: Addresses) -> Addresses:
        starts = np.array([each.start for each in self._ranges])
        within = np.searchsorted(starts, addresses, side="right") - 1
        return np.asarray(self._offsets[within] + addresses - starts[within])

    def read(self) -> Bytes:
        data = np.empty(self.size, np.uint8)
        for each, offset in zip(self._ranges, self._offsets, strict=False):
            self._device.read(each.start, data[offset : offset + len(each)])
        return data

    def write(self, data: Bytes) -> None:
        for each, offset in zip(self._ranges, self._offsets, strict=False):
            self._device.write(each.start, data[offset : offset + len(each)])


class Trials:
    """Each moves up to `size` bytes. A wrong byte, an error or a hang is a `CopyError`."""

    def __init__(self, device: Device, size: int, deadline: float, lock: bool = True) -> None:
        self._device = device
        self.size = size
        self._deadline = deadline
        self._lock = lock
        words = _RANDOM.bit_generator.random_raw((size + 2 * _MARGIN_BYTES) // 8 + 1)
        self._noise: Bytes = np.asarray(words).view(np.uint8)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_scratch" not in vars(self):
            return
        if any(device is self._device for device, _ in _abandoned):
            self._abandon_scratch()  # freeing it would wait for the hung copy
            return
        with contextlib.suppress(CopyError):
            if not self._scratch.unlocked:
                self._device.unlock(self._scratch.address)
            self._device.free(self._scratch.on_device)

    @functools.cached_property
    def _scratch(self) -> _Scratch:
        return _Scratch(self._device, self.size, self._lock)

    @property
    def unlocked(self) -> str:
        """Why the host's memory could not be page-locked, if it could not."""
        return self._scratch.unlocked

    def on_scratch(
        self, path: Path, page_sizes: Sequence[int], most_blocks: int = 1 << 20
    ) -> Speeds:
        """Scattered blocks with one page of each size, in memory that nobody else uses."""
        blocks = min(self.size // sum(page_sizes), most_blocks)
        start = address = self._scratch.on_device + _MARGIN_BYTES
        layers = []
        for size in page_sizes:
            layers.append(Pages(address, size, size))
            address += size * blocks
        copies = self._plan(layers, _RANDOM.permutation(blocks).tolist())
        image = _Image(self._device, [range(start - _MARGIN_BYTES, address + _MARGIN_BYTES)])
        self._check(path, copies, image, to_device=True)
        self._check(path, copies, image, to_device=False)
        return Speeds(self._speed(path, copies, True), self._speed(path, copies, False))

    def on_kv(self, path: Path, layers: Sequence[Pages], blocks: int) -> None:
        """The engine's own memory, which is left as it was.

        A load that hangs may still land later. So only block 0, which engines keep as a null
        block, is loaded into, and with harmless values. Stores read the far blocks too.
        """
        read = sorted({0, blocks // 2, blocks - 1})
        layers = _thinned(layers, self.size // (2 * len(read)))
        ranges = [_with_margin(pages, block, blocks) for pages in layers for block in read]
        image = _Image(self._device, ranges)
        saved, load, scratch = image.read(), self._plan(layers, [0]), self._scratch
        places = list(_places(load, image, scratch))
        try:
            self._check(path, load, image, to_device=True, bits=_HARMLESS_BITS)
            self._check(path, self._plan(layers, read), image, to_device=False)
        finally:
            for on_device, on_host in places:  # for a late load to find
                scratch.host[on_host] = saved[on_device]
            image.write(saved)

    def _plan(self, layers: Sequence[Pages], blocks: list[int]) -> Copies:
        layout = Layout([layers], max(blocks) + 1)
        return layout.plan([ChunkCopy(0, b"", blocks)], [_MARGIN_BYTES], self._scratch.address)

    def _check(
        self, path: Path, copies: Copies, image: _Image, to_device: bool, bits: int = 0xFF
    ) -> None:
        """A load writes bytes that have only these `bits`."""
        host = self._scratch.host[: int(copies.sizes.sum()) + 2 * _MARGIN_BYTES]
        places = list(_places(copies, image, self._scratch))
        on_device = self._noise[: image.size] | np.uint8(0xFF ^ bits)
        on_host = ~self._noise[: host.size]
        for there, here in places:  # so that any byte that is not copied shows
            np.invert(on_device[there], out=on_host[here])
        image.write(on_device)
        host[:] = on_host
        self._copy(path, copies, to_device)
        for there, here in places:
            if to_device:
                on_device[there] = on_host[here]
            else:
                on_host[here] = on_device[there]
        if not (np.array_equal(image.read(), on_device) and np.array_equal(host, on_host)):
            raise CopyError(f"a {_direction(to_device)} gave wrong bytes")

    def _speed(self, path: Path, copies: Copies, to_device: bool) -> float:
        seconds = min(self._copy(path, copies, to_device) for _ in range(_TIMED_RUNS))
        return float(copies.sizes.sum()) / seconds

    def _copy(self, path: Path, copies: Copies, to_device: bool) -> float:
        """Seconds, by way of a copier as when serving."""
        if path.needs_locked and self.unlocked:
            raise CopyError(f"host memory cannot be page-locked: {self.unlocked}")
        routes = {size: [path] for size in np.unique(copies.sizes).tolist()}
        copier, fence = Copier(self._device, routes, to_device), self._device.fence()
        fence.wait()
        began = time.perf_counter()
        futures = copier.submit(copies, fence, self._scratch)
        late = wait(futures, self._deadline).not_done
        seconds = time.perf_counter() - began
        for future in late:
            future.cancel()
        copier.stop(wait=not late)
        if late:
            self._abandon_scratch()
            raise CopyError(f"a {_direction(to_device)} hung for {self._deadline:g} s")
        for future in futures:
            if error := future.exception():
                raise CopyError(describe(error))
        return seconds

    def _abandon_scratch(self) -> None:
        _abandoned.append((self._device, self._scratch))
        del self._scratch


_abandoned: list[tuple[Device, _Scratch]] = []  # a hung copy may yet use them


def _places(copies: Copies, image: _Image, scratch: _Scratch) -> Iterator[tuple[slice, slice]]:
    """Where each page lies in the image and in the host's scratch."""
    columns = image.offsets_of(copies.device), copies.pool - scratch.address, copies.sizes
    for there, here, size in zip(*(column.tolist() for column in columns), strict=True):
        yield slice(there, there + size), slice(here, here + size)


def _thinned(layers: Sequence[Pages], most_bytes: int) -> list[Pages]:
    """Layers from the first to the last, cut to fit with their margins."""
    longest = most_bytes // 4 // mmap.PAGESIZE * mmap.PAGESIZE
    cut = [pages._replace(size=min(pages.size, longest)) for pages in layers]
    count = min(len(cut), most_bytes // (max(pages.size for pages in cut) + _MARGIN_BYTES))
    return [cut[n] for n in np.linspace(0, len(cut) - 1, count).round().astype(int)]


def _with_margin(pages: Pages, block: int, blocks: int) -> range:
    start = pages.address + block * pages.stride
    end_of_kv = pages.address + (blocks - 1) * pages.stride + pages.size
    return range(start, min(start + pages.size + _MARGIN_BYTES, end_of_kv))


def _direction(to_device: bool) -> str:
    return "load" if to_device else "store"
