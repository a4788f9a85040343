/* A libcuda.so.1 for tests. NVIDIA's header checks each signature, and defines each flag. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "hook.h"

#define FIRST_CONTEXT 0x1000
#define STREAM(stream) ((stream) == CU_STREAM_LEGACY ? 0 : W(stream))

static __thread CUcontext current;
int driver_version = CUDA_VERSION;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = driver_version, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  return snprintf(name, size, "late double"), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
    return PASS("uses_host_pointers", W(value), device);
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = (CUcontext)W(FIRST_CONTEXT + device), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) {
  return current = context, PASS("enter", W(context) - FIRST_CONTEXT);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return PASS("create_stream", W(stream), flags == CU_STREAM_NON_BLOCKING);
}
CUresult cuStreamSynchronize(CUstream stream) { return PASS("finish", STREAM(stream)); }
CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return PASS("create_event", W(event), flags & CU_EVENT_BLOCKING_SYNC);
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return PASS("record", W(event), STREAM(stream));
}
CUresult cuEventSynchronize(CUevent event) { return PASS("wait", W(event)); }
CUresult cuEventDestroy(CUevent event) { return PASS("destroy_event", W(event)); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return PASS("allocate", W(address), size); }
CUresult cuMemFree(CUdeviceptr address) { return PASS("free", address); }
CUresult cuMemGetInfo(size_t *free, size_t *total) { return PASS("memory", W(free), W(total)); }
CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  return PASS("allocate_pinned", W(address), size);
}
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
  return flags == CU_MEMHOSTREGISTER_DEVICEMAP ? PASS("register", W(address), size)
                                               : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemHostUnregister(void *address) { return PASS("unregister", W(address)); }

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t size) {
  return PASS("copy_now", target, W(source), size, 1);
}
CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t size) {
  return PASS("copy_now", W(target), source, size, 0);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
  return PASS("copy", target, W(source), size, STREAM(stream), 1);
}
CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
  return PASS("copy", W(target), source, size, STREAM(stream), 0);
}
CUresult cuMemcpyBatchAsync(CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *firsts, size_t kinds,
                            CUstream stream) {
  if (!STREAM(stream) || !count || kinds != 1 || firsts[0] != 0 ||
      attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_INVALID ||
      attributes->srcAccessOrder > CU_MEMCPY_SRC_ACCESS_ORDER_ANY ||
      attributes->flags & ~CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)
    return CUDA_ERROR_INVALID_VALUE;
  int early = attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  return PASS("batch", W(targets), W(sources), W(sizes), count, W(stream), early);
}
static CUresult batch_of_12_8(CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes,
                              size_t count, CUmemcpyAttributes *attributes, size_t *firsts,
                              size_t kinds, size_t *failed, CUstream stream) {
  *failed = SIZE_MAX;
  return cuMemcpyBatchAsync(targets, sources, sizes, count, attributes, firsts, kinds, stream);
}

/* What Triton's own loader and launcher call. A function is its module's image, kept. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return PASS("load_kernel", W(module), W(image));
}
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = (CUfunction)module, CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments,
                          void **extra) {
  return PASS("launch", W(function), STREAM(launch->hStream), *(CUdeviceptr *)arguments[0],
              *(CUdeviceptr *)arguments[1], *(int32_t *)arguments[2], *(int32_t *)arguments[3]);
}
CUresult cuGetErrorString(CUresult error, const char **text) {
  return *text = "an error of the double", CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char versioned[128];
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  *address = dlsym(self, versioned) ?: dlsym(self, name);
  if (!strcmp(name, "cuMemcpyBatchAsync") && version < 13000) {
    PFN_cuMemcpyBatchAsync_v12080 older = batch_of_12_8;
    *address = version < 12080 ? NULL : older;
  }
  if (status) *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
