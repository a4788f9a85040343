"""A double of `torch.cuda` that does all work as late as its events allow.

Work runs only when the host waits for an event behind it. So a copy that lacks a fence runs before
the work that it should have followed, and one that nobody waits for never runs.
"""

import contextlib
import ctypes
import threading
from collections import deque

from kvtier.device.cuda import Calls, Cuda

INDEX = 3


class LateCuda:
    def __init__(self):
        self.registered = {}
        self.calls = []  # (name, stream)
        self.refuses_to_register = False
        self._running = threading.RLock()
        self._thread = threading.local()  # the current device and stream, as in CUDA
        self.default_stream = self.Stream(INDEX)

    def device(self):
        def queue(name):
            return lambda *args: self._queue_copies(name, *args)

        calls = Calls(queue("dma"), queue("kernel"), self._register, self._unregister)
        return Cuda(INDEX, calls, self)

    def compute(self, work):
        self.current_stream(INDEX).work.append(work)

    def synchronize(self):
        done = self.Event()
        done.record(self.current_stream(INDEX))
        done.synchronize()

    def set_device(self, index):
        self._thread.device = index

    def current_stream(self, index):
        assert index == INDEX
        return getattr(self._thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        earlier, self._thread.stream = self.current_stream(INDEX), stream
        try:
            yield
        finally:
            self._thread.stream = earlier

    def Stream(self, index):
        assert index == INDEX
        return _Stream()

    def Event(self, blocking=False):
        return _Event(self._running)

    def _queue_copies(self, name, sources, targets, sizes, any_order):
        assert self._thread.device == INDEX
        stream = self.current_stream(INDEX)
        self.calls.append((name, stream))

        def copies():
            return zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True)

        if name == "kernel":
            assert all(self._is_registered(source, size) for _, source, size in copies())
        if any_order:  # the driver may then read the sources at once, ahead of the stream
            read = [(target, ctypes.string_at(source, n), n) for target, source, n in copies()]
            stream.work.append(lambda: [ctypes.memmove(*copy) for copy in read])
        else:
            stream.work.append(lambda: [ctypes.memmove(*copy) for copy in copies()])

    def _is_registered(self, address, size):
        spans = self.registered.items()
        return any(start <= address and address + size <= start + n for start, n in spans)

    def _register(self, address, size):
        assert self._thread.device == INDEX and address not in self.registered
        if not self.refuses_to_register:
            self.registered[address] = size
        return not self.refuses_to_register

    def _unregister(self, address):
        del self.registered[address]


class _Stream:
    def __init__(self):
        self.work = deque()

    def wait_event(self, event):
        self.work.append(event.synchronize)


class _Event:
    def __init__(self, running):
        self._running, self._stream = running, None

    def record(self, stream):
        self._stream = stream
        stream.work.append(lambda: setattr(self, "_stream", None))

    def synchronize(self):
        with self._running:
            while self._stream is not None:
                self._stream.work.popleft()()
