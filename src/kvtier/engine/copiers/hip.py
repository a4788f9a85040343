"""AMD's runtime, called directly: torch's ROCm builds bring no binding for it."""

import ctypes
from typing import Any

from kvtier.engine.copiers.base import CopyError, UnsupportedError
from kvtier.engine.copiers.driver import ASYNC_COPY, AsyncCopy, BatchCopy

_STREAM_NON_BLOCKING = 1
_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2


class Hip:
    # hipMemcpyBatchAsync has corrupted memory beside graph replay (ROCm/rocm-systems#11662), which
    # no self-test could see. A kernel's fault on registered memory would end the process.
    paths: tuple[str, ...] = ("plain",)

    def __init__(self, index: int, library: ctypes.CDLL) -> None:
        self._index = index
        self._library = library
        library.hipGetErrorName.restype = ctypes.c_char_p
        model = ctypes.create_string_buffer(256)
        self._call("hipDeviceGetName", ctypes.addressof(model), len(model), index)
        self.name = f"GPU {index} ({model.value.decode()})"

    def enter(self) -> None:
        self._call("hipSetDevice", self._index)

    def check(self, result: int, call: str) -> None:
        if result:
            self._library.hipGetLastError()  # or torch's next check would raise it
            raise CopyError(f"{call} failed with {self._library.hipGetErrorName(result).decode()}")

    def create_stream(self) -> int:
        return self._create("hipStreamCreateWithFlags", _STREAM_NON_BLOCKING)

    def create_event(self) -> int:
        return self._create("hipEventCreateWithFlags", _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING)

    def record(self, event: int, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def wait(self, event: int) -> None:
        self._call("hipEventSynchronize", event)

    def destroy_event(self, event: int) -> None:
        self._library.hipEventDestroy(ctypes.c_uint64(event))

    def register(self, address: int, size: int) -> None:
        self._call("hipHostRegister", address, size, 0)

    def unregister(self, address: int) -> None:
        self._call("hipHostUnregister", address)

    def allocate(self, size: int) -> int:
        return self._create("hipMalloc", size)

    def allocate_pinned(self, size: int) -> int:
        return self._create("hipHostMalloc", size, 0)

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def free_bytes(self) -> int:
        total = ctypes.c_size_t()
        return self._create("hipMemGetInfo", ctypes.addressof(total))

    def copy_now(self, target: int, source: int, size: int, to_device: bool) -> None:
        self._call("hipMemcpyHtoD" if to_device else "hipMemcpyDtoH", target, source, size)
        self._call("hipStreamSynchronize", 0)

    def async_copy(self, to_device: bool) -> AsyncCopy:
        name = "hipMemcpyHtoDAsync" if to_device else "hipMemcpyDtoHAsync"
        return ASYNC_COPY((name, self._library))

    def batch_copy(self, to_device: bool) -> BatchCopy:
        raise UnsupportedError("the batched copy is for NVIDIA's GPUs")

    def kernel_architecture(self) -> int:
        raise UnsupportedError("the kernel is for NVIDIA's GPUs")

    def _create(self, name: str, *arguments: int) -> int:
        """For a function that returns a value through its first argument."""
        value = ctypes.c_uint64()
        self._call(name, ctypes.addressof(value), *arguments)
        return value.value

    def _call(self, name: str, *arguments: int) -> None:
        function: Any = getattr(self._library, name)
        self.check(function(*map(ctypes.c_uint64, arguments)), name)
