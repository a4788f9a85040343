"""NVIDIA's driver, through cuda-bindings, which comes with torch's CUDA builds."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from kvtier.engine.copiers.base import CopyError, UnsupportedError
from kvtier.engine.copiers.driver import ASYNC_COPY, AsyncCopy, BatchCopy
from kvtier.engine.layout import Addresses

# A driver gives a function as it was in the release that is asked for. So CUDA 13, which changed
# cuMemcpyBatchAsync's arguments, still serves these.
_BATCH_RELEASE = 12080
_COPY_RELEASE = 3020
# (targets, sources, sizes, count, attributes, their first copies, their count, failed, stream)
_BATCH_COPY = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 9)


class Cuda:
    paths: tuple[str, ...] = ("batch", "kernel", "plain")

    def __init__(self, index: int) -> None:
        self._call(cu.cuInit, 0)
        self._device = self._call(cu.cuDeviceGet, index)
        self._context = self._call(cu.cuDevicePrimaryCtxRetain, self._device)  # torch's own
        model = self._call(cu.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode()
        self.name = f"GPU {index} ({model})"

    def enter(self) -> None:
        self._call(cu.cuCtxSetCurrent, self._context)

    def check(self, result: int, call: str) -> None:
        if result:
            raise CopyError(f"{call} failed with {cu.CUresult(result).name}")

    def create_stream(self) -> int:
        return int(self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def create_event(self) -> int:
        flags = cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return int(self._call(cu.cuEventCreate, flags))

    def record(self, event: int, stream: int) -> None:
        # torch's stream 0 is the legacy one, whatever cuda-bindings is set to take 0 for.
        self._call(cu.cuEventRecord, event, stream or cu.CU_STREAM_LEGACY)

    def wait(self, event: int) -> None:
        self._call(cu.cuEventSynchronize, event)

    def destroy_event(self, event: int) -> None:
        cu.cuEventDestroy(event)

    def register(self, address: int, size: int) -> None:
        self._call(cu.cuMemHostRegister, address, size, cu.CU_MEMHOSTREGISTER_DEVICEMAP)

    def unregister(self, address: int) -> None:
        self._call(cu.cuMemHostUnregister, address)

    def allocate(self, size: int) -> int:
        return int(self._call(cu.cuMemAlloc, size))

    def allocate_pinned(self, size: int) -> int:
        return int(self._call(cu.cuMemHostAlloc, size, 0))

    def free(self, address: int) -> None:
        self._call(cu.cuMemFree, address)

    def free_bytes(self) -> int:
        return int(self._call(cu.cuMemGetInfo))

    def copy_now(self, target: int, source: int, size: int, to_device: bool) -> None:
        self._call(cu.cuMemcpyHtoD if to_device else cu.cuMemcpyDtoH, target, source, size)
        # From pageable memory, the call returns as soon as the bytes are staged.
        self._call(cu.cuStreamSynchronize, 0)

    def async_copy(self, to_device: bool) -> AsyncCopy:
        name = "cuMemcpyHtoDAsync" if to_device else "cuMemcpyDtoHAsync"
        return ASYNC_COPY(self._address_of(name, _COPY_RELEASE))

    def batch_copy(self, to_device: bool) -> BatchCopy:
        self._check_host_addresses()
        # The binding's own wrapper takes lists, and would hold the GIL for an object a page.
        call = _BATCH_COPY(self._address_of("cuMemcpyBatchAsync", _BATCH_RELEASE))
        attributes, first_copy = cu.CUmemcpyAttributes(), ctypes.c_size_t(0)
        attributes.flags = cu.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
        orders = cu.CUmemcpySrcAccessOrder
        if to_device:  # no work on the GPU writes a slot that is being loaded
            attributes.srcAccessOrder = orders.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
        else:
            attributes.srcAccessOrder = orders.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM

        def queue(sources: Addresses, targets: Addresses, sizes: Addresses, stream: int) -> None:
            failed = ctypes.c_size_t()
            pages = targets.ctypes.data, sources.ctypes.data, sizes.ctypes.data, len(sizes)
            options = attributes.getPtr(), ctypes.addressof(first_copy), 1
            result = call(*pages, *options, ctypes.addressof(failed), stream)
            self.check(result, "cuMemcpyBatchAsync")

        return queue

    def kernel_architecture(self) -> int:
        self._check_host_addresses()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        return 10 * major + minor

    def _check_host_addresses(self) -> None:
        """Where they differ, as under WSL, a batch or a kernel would end the engine's context."""
        if not self._attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
            raise UnsupportedError(
                "this GPU sees host memory at other addresses than the host does"
            )

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call(cu.cuDeviceGetAttribute, attribute, self._device))

    def _address_of(self, name: str, release: int) -> int:
        if self._call(cu.cuDriverGetVersion) < release:
            raise UnsupportedError(
                f"{name} needs a driver for CUDA {release // 1000}.{release % 1000 // 10}"
            )
        address = self._call(cu.cuGetProcAddress, name.encode(), release, 0)
        if not address:
            raise CopyError(f"the driver has no {name}")
        return int(address)

    def _call(self, function: Any, *arguments: Any) -> Any:
        """The binding returns a status, and then the results. This gives the first of those."""
        status, *results = function(*arguments)
        self.check(int(status), function.__name__)
        return results[0] if results else None
