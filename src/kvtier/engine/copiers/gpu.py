"""KV on a GPU: its three paths, on streams of their own."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from importlib.util import find_spec
from queue import SimpleQueue

import numpy as np

from kvtier.engine.copiers.base import MAX_BATCH_PAGES, Bytes, CopyError, Fence, Path
from kvtier.engine.copiers.driver import AsyncCopy, Driver
from kvtier.engine.layout import Addresses

_OVERLAP = 2  # one batch is submitted while the other is copied
_KERNEL_HANDICAP = 1.1  # it takes multiprocessors from the model
_RESERVE_BYTES = 128 << 20  # of the GPU's memory, which page tables must leave to the model
_TABLE_SHAPE = (3, MAX_BATCH_PAGES)
_ROW_BYTES = MAX_BATCH_PAGES * 8


class Gpu:
    """`model_stream` gives the calling thread's current stream."""

    has_graphs = True
    overlap = store_overlap = _OVERLAP
    batch_bytes = 64 << 20  # a quarter of what the server grants a lane: two wait while two run

    def __init__(self, driver: Driver, model_stream: Callable[[], int]) -> None:
        self.name, self.paths = driver.name, driver.paths
        self.driver = driver
        self._model_stream = model_stream
        self._locking_takes_memory = False

    def open(self, path: str) -> Path:
        self.driver.enter()
        kind = {"batch": _Batched, "kernel": _Kernel, "plain": _Plain}[path]
        load, store = kind(self.driver, to_device=True), kind(self.driver, to_device=False)
        handicap = _KERNEL_HANDICAP if kind is _Kernel else 1
        return Path(path, load.copy, store.copy, kind is not _Plain, handicap)

    def fence(self) -> Fence:
        return _Fence(self.driver, self._model_stream())

    def lock(self, address: int, size: int) -> None:
        self.driver.enter()
        free = self.driver.free_bytes()
        if self._locking_takes_memory and free < _RESERVE_BYTES:
            raise CopyError("its page tables would take the last of the GPU's memory")
        self.driver.register(address, size)
        self._locking_takes_memory |= self.driver.free_bytes() < free

    def unlock(self, address: int) -> None:
        self.driver.enter()
        self.driver.unregister(address)

    def allocate(self, size: int) -> int:
        self.driver.enter()
        return self.driver.allocate(size)

    def free(self, address: int) -> None:
        self.driver.enter()
        self.driver.free(address)

    def read(self, address: int, into: Bytes) -> None:
        self.driver.enter()
        self.driver.copy_now(into.ctypes.data, address, into.size, to_device=False)

    def write(self, address: int, data: Bytes) -> None:
        self.driver.enter()
        self.driver.copy_now(address, data.ctypes.data, data.size, to_device=True)


class _Event:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._handle = driver.create_event()
        weakref.finalize(self, driver.destroy_event, self._handle).atexit = False

    def record(self, stream: int) -> None:
        self._driver.record(self._handle, stream)

    def wait(self) -> None:
        self._driver.wait(self._handle)


class _Fence:
    def __init__(self, driver: Driver, stream: int) -> None:
        driver.enter()
        self._driver, self._event, self._passed = driver, _Event(driver), False
        self._event.record(stream)

    def wait(self) -> None:
        if not self._passed:  # each call to the driver means a wait for the GIL after it
            self._driver.enter()
            self._event.wait()
            self._passed = True


class _Table:
    """One batch's rows of sources, targets and sizes, page-locked and with room on the GPU."""

    def __init__(self, driver: Driver) -> None:
        self.address = driver.allocate_pinned(3 * _ROW_BYTES)
        self.on_device = driver.allocate(2 * _ROW_BYTES)
        pointer = ctypes.cast(self.address, ctypes.POINTER(ctypes.c_int64))
        self.rows: Addresses = np.ctypeslib.as_array(pointer, _TABLE_SHAPE)
        self.done = _Event(driver)


class _Stream:
    """One path in one direction. It is never freed: that would wait for all of the GPU's work."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._handle = driver.create_stream()
        self._tables: SimpleQueue[_Table] = SimpleQueue()
        for _ in range(_OVERLAP):
            self._tables.put(_Table(driver))

    def copy(self, sources: Addresses, targets: Addresses, size: int) -> None:
        self._driver.enter()
        table = self._tables.get()
        try:
            rows = table.rows[:, : len(sources)]
            rows[0], rows[1], rows[2] = sources, targets, size
            self._queue(table, *rows)
        finally:
            try:
                # Even after an error: a part of the batch may have been queued.
                table.done.record(self._handle)
                table.done.wait()
            finally:
                self._tables.put(table)

    def _queue(
        self, table: _Table, sources: Addresses, targets: Addresses, sizes: Addresses
    ) -> None:
        raise NotImplementedError


class _Batched(_Stream):
    """The driver takes the whole batch in one call."""

    def __init__(self, driver: Driver, to_device: bool) -> None:
        self._batch_copy = driver.batch_copy(to_device)
        super().__init__(driver)

    def _queue(
        self, table: _Table, sources: Addresses, targets: Addresses, sizes: Addresses
    ) -> None:
        self._batch_copy(sources, targets, sizes, self._handle)


class _Kernel(_Stream):
    """The GPU's cores read and write the pool themselves, which suits small pages."""

    def __init__(self, driver: Driver, to_device: bool) -> None:
        from kvtier.engine.copiers.kernel import Kernel

        self._kernel = Kernel(driver.kernel_architecture())
        self._upload = driver.async_copy(to_device=True)
        super().__init__(driver)

    def _queue(
        self, table: _Table, sources: Addresses, targets: Addresses, sizes: Addresses
    ) -> None:
        result = self._upload(table.on_device, table.address, 2 * _ROW_BYTES, self._handle)
        self._driver.check(result, "the copy of the kernel's table")
        rows = table.on_device, table.on_device + _ROW_BYTES
        self._kernel.launch(sources, targets, int(sizes[0]), rows, self._handle)


class _Plain(_Stream):
    """One asynchronous copy for each page, which every driver has."""

    def __init__(self, driver: Driver, to_device: bool) -> None:
        self._async_copy = driver.async_copy(to_device)
        self._queue_each = _compiled_queue_each()
        super().__init__(driver)
        nothing = np.empty(0, np.int64)
        self._queue_each(self._async_copy, nothing, nothing, nothing, 0)  # compiles it

    def _queue(
        self, table: _Table, sources: Addresses, targets: Addresses, sizes: Addresses
    ) -> None:
        result = self._queue_each(self._async_copy, sources, targets, sizes, self._handle)
        self._driver.check(result, "an asynchronous copy")


def _queue_each(
    copy: AsyncCopy, sources: Addresses, targets: Addresses, sizes: Addresses, stream: int
) -> int:
    for n in range(len(sizes)):
        result = copy(int(targets[n]), int(sources[n]), int(sizes[n]), stream)
        if result:
            return result
    return 0


@functools.cache
def _compiled_queue_each() -> Callable[..., int]:
    """In Python the loop would take the GIL from the model's thread once for each page."""
    if find_spec("numba") is None:
        return _queue_each
    from numba import njit

    return njit(nogil=True)(_queue_each)  # type: ignore[no-any-return]
