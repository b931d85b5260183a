// What torch asks the driver, beyond what the stand-in's has.
#include <cuda.h>

extern "C" long standin_counter(const char* name);

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = standin_counter("devices") >> device & 1;
  return CUDA_SUCCESS;
}

// torch registers one around its calls, to add the driver's log to an error.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
