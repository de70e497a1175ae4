// Stands in for libcuda.so.1, as far as Triton needs it to load and launch a kernel. Launches go to a callback.
#include <string.h>

#include "cuda.h"

static void (*on_launch)(const unsigned* sizes, void* function, int overlaps, void** parameters);
static uintptr_t functions;

void set_callback(void* callback) { on_launch = callback; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  const unsigned sizes[] = {config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                            config->sharedMemBytes};
  int overlaps = 0;
  for (unsigned at = 0; at < config->numAttrs; ++at) {
    if (config->attrs[at].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) return CUDA_ERROR_NOT_SUPPORTED;
    overlaps = 1;
  }
  on_launch(sizes, function, overlaps, parameters);
  return CUDA_SUCCESS;
}

// The map is its arguments, as the address and then 32-bit words.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  cuuint32_t words[32] = {0, 0, swizzle, dtype}, *next = words + 4;
  for (unsigned at = 0; at < rank; ++at) *next++ = shape[at];
  for (unsigned at = 1; at < rank; ++at) *next++ = strides[at - 1];
  for (unsigned at = 0; at < rank; ++at) *next++ = box[at];
  *next = interleave | fill;
  memcpy(map, words, sizeof words);
  return cuTensorMapReplaceAddress(map, address);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  memcpy(map, &address, sizeof address);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)++functions;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Of the device's attributes, only the size of shared memory matters.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = 227 * 1024;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = "the stub driver does not support this";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return CUDA_SUCCESS; }
