"""A GPU behind the real driver interface, which does all work as late as its events allow.

Work runs only when the host waits for an event behind it. So a copy that lacks a fence runs before
the work that it should have followed, and one that nobody waits for never runs. Calls come through
cuda-bindings, ctypes and Triton's launcher into cuda.c or hip.c, and from there to `LateGpu`.
"""

import ctypes
import functools
import itertools
import mmap
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from typing import NamedTuple
from unittest import mock

import numpy as np

from kvtier.engine.copiers.gpu import Gpu
from kvtier.engine.copiers.hip import Hip
from tests.support.late_gpu import libraries

INVALID_VALUE, OUT_OF_MEMORY, UNKNOWN = 1, 2, 999
MOST_IN_A_BATCH = 8192

misuse = []  # what a real driver would have refused or suffered
_gpus = weakref.WeakValueDictionary()
_numbers = itertools.count(0x100)
_thread = threading.local()  # its current GPU, as in CUDA
_events = {}  # to the stream that has yet to reach them
_kernels = {}  # to their word sizes


class Batch(NamedTuple):
    path: str
    to_device: bool
    stream: int
    pages: list  # of (target, source, size)


class LateGpu:
    """`fault(batch)` may answer "wrong", "beyond", "error", "hang" or "hang in the call"."""

    def __init__(self, vendor="cuda", kernels=False):
        self.vendor, self.kernels, self.index = vendor, kernels, next(_numbers)
        self.uses_host_pointers = True
        self.fault = lambda batch: None
        self.refuses_to_register = lambda address: False
        self.free_bytes, self.bytes_to_register = 1 << 30, 0
        self.batches = []
        self.registered = {}
        self.last_error = self.hangs = 0
        self.hanging, self.released = threading.Event(), threading.Event()
        self._memory, self._pinned, self._mappings = {}, {}, {}
        self._streams = {0: _Stream()}
        self._failed = set()  # threads that have yet to hear that their kernel failed
        self.model_stream = self._new_stream()
        _gpus[self.index] = self

    def device(self):
        library = libraries.load(self.vendor)
        library.set_hook(_hook)
        if self.vendor == "hip":
            return Gpu(Hip(self.index, library), lambda: self.model_stream)
        from kvtier.engine.copiers.cuda import Cuda

        driver = Cuda(self.index)
        if self.kernels:
            _give_triton_the_double()
        else:  # which spares the test Triton
            driver.paths = ("batch", "plain")
        return Gpu(driver, lambda: self.model_stream)

    def adopt(self, address, size):
        """Take these bytes for the GPU's memory."""
        self._memory[address] = size

    def compute(self, work):
        self._streams[self.model_stream].work.append(work)

    def synchronize(self):
        self.on_finish(self.model_stream)

    def queued(self, stream):
        return len(self._streams[stream].work)

    # The driver's calls. They return an error's number, or nothing.

    def on_create_stream(self, result, non_blocking):
        assert non_blocking, "the stream would hold up the default one"
        _put(result, self._new_stream())

    def on_create_event(self, result, blocking):
        assert blocking, "waiting would spin a core"
        _events[_put(result, next(_numbers))] = None

    def on_record(self, event, stream):
        _events[event] = self._streams[stream]
        self._streams[stream].work.append(
            lambda: event in _events and _events.update({event: None})
        )

    def on_wait(self, event):
        if stream := _events[event]:
            stream.run_while(lambda: _events[event])
        # Whichever thread's wait ran the kernel: in CUDA, every call after it would fail.
        if threading.get_ident() in self._failed:
            self._failed.remove(threading.get_ident())
            return UNKNOWN
        return None

    def on_finish(self, stream):
        self._streams[stream].run_while(lambda: self._streams[stream].work)

    def on_allocate(self, result, size):
        self._memory[_put(result, self._map(size))] = size

    def on_allocate_pinned(self, result, size):
        self._pinned[_put(result, self._map(size))] = size

    def on_free(self, address):
        self._check_that_nothing_hangs()
        del self._memory[address], self._mappings[address]

    def on_memory(self, free, total):
        _put(free, self.free_bytes)
        _put(total, 1 << 36)

    def on_register(self, address, size):
        assert not _within(self.registered, address, 1), "it is registered already"
        if self.refuses_to_register(address):
            return OUT_OF_MEMORY
        self.free_bytes -= self.bytes_to_register
        self.registered[address] = size
        return None

    def on_unregister(self, address):
        self._check_that_nothing_hangs()
        del self.registered[address]

    def on_take_last_error(self, _):
        self.last_error = 0

    def on_copy_now(self, target, source, size, to_device):
        self._check_direction([(target, source, size)], to_device)
        self._streams[0].work.append(self._mover([(target, source, size)], early=to_device))
        if not to_device:  # the other way, it returns once the bytes are staged
            self.on_finish(0)

    def on_copy(self, target, source, size, stream, to_device):
        pages = [(target, source, size)]
        self._check_direction(pages, to_device)
        if _within(self._pinned, source, size):  # the kernel's table
            return self._streams[stream].work.append(self._mover(pages, early=False))
        staged = to_device and not _within(self.registered, source, size)
        return self._queue(Batch("plain", bool(to_device), stream, pages), early=staged)

    def on_batch(self, targets, sources, sizes, count, stream, early):
        assert count <= MOST_IN_A_BATCH and self.uses_host_pointers
        pages = list(zip(*(_words(row, count) for row in (targets, sources, sizes)), strict=True))
        return self._queue(self._batch("batch", stream, pages), early)

    def on_load_kernel(self, result, image):
        self._check_that_nothing_hangs()
        _kernels[_put(result, next(_numbers))] = _word_bytes_of(image)

    def on_launch(self, kernel, stream, sources, targets, page_words, words):
        count, size = words // page_words, page_words * _kernels[kernel]
        launcher = threading.get_ident()
        assert _within(self._memory, sources, 8 * count) and _within(
            self._memory, targets, 8 * count
        )

        def read_table():
            pages = [
                (*pair, size)
                for pair in zip(_words(targets, count), _words(sources, count), strict=True)
            ]
            batch = self._batch("kernel", stream, pages)
            for target, source, _ in pages:
                assert _within(self.registered, source if batch.to_device else target, size)
                assert not (target | source) % _kernels[kernel], "a misaligned word"
            return batch

        def run():
            self.batches.append(batch := read_table())
            fault = self.fault(batch)
            if fault == "error":
                self._failed.add(launcher)
            else:
                self._with_fault(self._mover(batch.pages, early=False), batch, fault)

        self._streams[stream].work.append(run)

    def _batch(self, path, stream, pages):
        to_device = _within(self._memory, pages[0][0], 1)
        self._check_direction(pages, to_device)
        return Batch(path, to_device, stream, pages)

    def _queue(self, batch, early):
        assert batch.stream not in (0, self.model_stream), "copies need a stream of their own"
        self.batches.append(batch)
        fault = self.fault(batch)
        if fault == "hang in the call":
            self._hang()
        # A call that fails may have queued a part of its batch.
        move = self._mover(
            batch.pages[: len(batch.pages) // 2 if fault == "error" else None], early
        )
        self._streams[batch.stream].work.append(lambda: self._with_fault(move, batch, fault))
        return INVALID_VALUE if fault == "error" else None

    def _with_fault(self, move, batch, fault):
        if fault == "hang" or (fault == "hang in the call" and batch.path == "kernel"):
            self._hang()
        move()
        target, _, size = batch.pages[-1]
        if fault in ("wrong", "beyond"):
            ctypes.c_uint8.from_address(target + size - (fault == "wrong")).value ^= 1

    def _mover(self, pages, early):
        if early:  # the driver may read the sources at once, ahead of the stream
            pages = [(target, ctypes.string_at(source, n), n) for target, source, n in pages]
        return lambda: [ctypes.memmove(*page) for page in pages]

    def _check_direction(self, pages, to_device):
        for target, source, size in pages:
            on_device, on_host = (target, source) if to_device else (source, target)
            assert _within(self._memory, on_device, size), "it is not the GPU's memory"
            assert not _within(self._memory, on_host, 1), "it is not the host's memory"

    def _hang(self):
        self.hangs += 1
        self.hanging.set()
        self.released.wait()

    def _check_that_nothing_hangs(self):
        assert self.released.is_set() or not self.hanging.is_set(), "it would wait for the hang"

    def _new_stream(self):
        self._streams[number := next(_numbers)] = _Stream()
        return number

    def _map(self, size):
        mapping = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self._mappings[mapping.ctypes.data] = mapping
        return mapping.ctypes.data


class _Stream:
    def __init__(self):
        self.work = deque()
        self._running = threading.RLock()

    def run_while(self, condition):
        with self._running:
            while condition():
                self.work.popleft()()


@libraries.HOOK
def _hook(call, arguments, count):
    call, arguments, gpu = call.decode(), arguments[:count], getattr(_thread, "gpu", None)
    try:
        if call == "enter":
            _thread.gpu = _gpus[arguments[0]]
        elif call == "destroy_event":
            del _events[arguments[0]]
        elif call == "uses_host_pointers":
            ctypes.c_int.from_address(arguments[0]).value = _gpus[arguments[1]].uses_host_pointers
        else:
            assert gpu, "this thread has no current GPU"
            if error := getattr(gpu, f"on_{call}")(*arguments):
                gpu.last_error = error
                return error
    except Exception:
        misuse.append(f"{call}: {traceback.format_exc()}")
        return UNKNOWN
    return 0


@functools.cache
def _give_triton_the_double():
    """Triton would ask torch for the GPU, and this torch knows of none."""
    from triton.backends.nvidia import driver as nvidia
    from triton.runtime import driver

    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton links to more than it calls for this kernel
    try:
        with mock.patch.object(nvidia, "libcuda_dirs", lambda: [libraries.folder().name]):
            active = nvidia.CudaDriver()
    finally:
        sys.setdlopenflags(flags)
    active.get_current_device = lambda: _thread.gpu.index
    active.get_device_capability = lambda device: (9, 0)
    driver.set_active(active)


def _word_bytes_of(image):
    from kvtier.engine.copiers.kernel import compile_for

    for word_bytes in (8, 1):
        cubin = compile_for(90, word_bytes).asm["cubin"]
        if all(ctypes.string_at(image + at, len(part)) == part for at, part in _parts(cubin)):
            return word_bytes
    raise AssertionError("it is not the kernel for this GPU")


def _parts(data):
    """In small steps, so that a comparison ends before a shorter image does."""
    return ((at, data[at : at + 64]) for at in range(0, len(data), 64))


def _within(ranges, address, size):
    for start, n in ranges.copy().items():  # every copy asks, and any() is slower
        if start <= address and address + size <= start + n:
            return True
    return False


def _words(address, count):
    return (ctypes.c_uint64 * count).from_address(address)[:]


def _put(address, value):
    ctypes.c_uint64.from_address(address).value = value
    return value
