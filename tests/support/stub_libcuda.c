// A libcuda.so.1 for machines with no GPU. Loads and launches go to callbacks; the rest answers as an H100 would.
#include "cuda.h"

CUresult (*on_load)(CUmodule *module, const void *image);
CUresult (*on_launch)(CUfunction function, const unsigned *grid_and_block, unsigned shared, CUstream stream,
                      void **parameters);

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return on_load(module, image); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  unsigned sizes[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ};
  return on_launch(function, sizes, c->sharedMemBytes, c->hStream, parameters);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT                ? 114
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 * 1024
                                                                                : 32;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "the stub refused it";
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

// Triton links against these, and a launch of topsc's must not need them.
#define REFUSED(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_ERROR_NOT_SUPPORTED; }
REFUSED(cuCtxGetDevice, CUdevice *device)
REFUSED(cuCtxGetLimit, size_t *value, CUlimit limit)
REFUSED(cuCtxSetCurrent, CUcontext context)
REFUSED(cuCtxSetLimit, CUlimit limit, size_t value)
REFUSED(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device)
REFUSED(cuDriverGetVersion, int *version)
REFUSED(cuPointerGetAttribute, void *data, CUpointer_attribute attribute, CUdeviceptr pointer)
REFUSED(cuPointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr pointer)
REFUSED(cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *status)
