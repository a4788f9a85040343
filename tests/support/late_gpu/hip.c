/* A HIP runtime for tests. AMD's header checks each signature, and defines each flag. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdio.h>

#include "hook.h"

hipError_t hipDeviceGetName(char *name, int size, hipDevice_t device) {
  return snprintf(name, size, "late double"), hipSuccess;
}
hipError_t hipSetDevice(int device) { return PASS("enter", device); }
hipError_t hipGetLastError(void) { return PASS("take_last_error", 0); }
const char *hipGetErrorName(hipError_t error) { return "an error of the double"; }

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  return PASS("create_stream", W(stream), flags == hipStreamNonBlocking);
}
hipError_t hipStreamSynchronize(hipStream_t stream) { return PASS("finish", W(stream)); }
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  return PASS("create_event", W(event), flags == (hipEventBlockingSync | hipEventDisableTiming));
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return PASS("record", W(event), W(stream));
}
hipError_t hipEventSynchronize(hipEvent_t event) { return PASS("wait", W(event)); }
hipError_t hipEventDestroy(hipEvent_t event) { return PASS("destroy_event", W(event)); }

hipError_t hipMalloc(void **address, size_t size) { return PASS("allocate", W(address), size); }
hipError_t hipFree(void *address) { return PASS("free", W(address)); }
hipError_t hipMemGetInfo(size_t *free, size_t *total) { return PASS("memory", W(free), W(total)); }
hipError_t hipHostMalloc(void **address, size_t size, unsigned flags) {
  return PASS("allocate_pinned", W(address), size);
}
hipError_t hipHostRegister(void *address, size_t size, unsigned flags) {
  return flags == hipHostRegisterDefault ? PASS("register", W(address), size) : hipErrorInvalidValue;
}
hipError_t hipHostUnregister(void *address) { return PASS("unregister", W(address)); }

hipError_t hipMemcpyHtoD(hipDeviceptr_t target, const void *source, size_t size) {
  return PASS("copy_now", W(target), W(source), size, 1);
}
hipError_t hipMemcpyDtoH(void *target, hipDeviceptr_t source, size_t size) {
  return PASS("copy_now", W(target), W(source), size, 0);
}
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t target, const void *source, size_t size,
                              hipStream_t stream) {
  return PASS("copy", W(target), W(source), size, W(stream), 1);
}
hipError_t hipMemcpyDtoHAsync(void *target, hipDeviceptr_t source, size_t size, hipStream_t stream) {
  return PASS("copy", W(target), W(source), size, W(stream), 0);
}
