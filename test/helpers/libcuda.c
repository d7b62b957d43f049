// A stand-in for the CUDA driver that hands each load and launch to libcuda.py.
// It is built against the real cuda.h, so it sees arguments as the driver would.

#include <cuda.h>
#include <stdint.h>

uintptr_t (*on_load)(const void *image);
CUresult (*on_launch)(CUfunction, const unsigned dimensions[7], CUstream, void **parameters);
CUresult (*on_function)(CUmodule, const char *name);
CUresult (*on_shared_limit)(CUfunction, int bytes);

static _Thread_local CUcontext contexts[8];
static _Thread_local int depth;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "refused by the stub";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(uintptr_t)(0xC0DA00000000 + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = contexts[depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  contexts[depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts[++depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  *context = contexts[depth--];
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (!contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  *module = (CUmodule)on_load(image);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return on_function(module, name);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return on_shared_limit(function, value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters,
                          void **extra) {
  if (!contexts[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  if (c->numAttrs || extra) return CUDA_ERROR_INVALID_VALUE;
  unsigned dimensions[] = {c->gridDimX,  c->gridDimY,  c->gridDimZ,      c->blockDimX,
                           c->blockDimY, c->blockDimZ, c->sharedMemBytes};
  return on_launch(function, dimensions, c->hStream, parameters);
}
