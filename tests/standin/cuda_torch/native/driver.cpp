// What torch asks the driver, beyond what the stand-in's has.
#include <cuda.h>
#include <dlfcn.h>

#include "device.h"

extern "C" long standin_counter(const char* name);

// A real handle is a pointer. torch takes an odd one for the number of a stream in its pool.
uintptr_t standin_stream_create(unsigned flags) {
  auto create = (decltype(&standin_stream_create))dlsym(RTLD_NEXT, __func__);
  uintptr_t stream;
  while ((stream = create(flags)) & 1) standin_stream_destroy(stream);
  return stream;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = standin_counter("devices") >> device & 1;
  return CUDA_SUCCESS;
}

// torch registers one around its calls, to add the driver's log to an error.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
