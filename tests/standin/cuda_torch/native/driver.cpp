// What torch needs of the driver, beyond what the stand-in's has.
#include <dlfcn.h>

#include "device.h"

extern "C" {

long standin_counter(const char* name);

// A real handle is a pointer. torch takes an odd one for the number of a stream in its pool.
uintptr_t standin_stream_create(unsigned flags) {
  auto create = (decltype(&standin_stream_create))dlsym(RTLD_NEXT, __func__);
  uintptr_t stream;
  while ((stream = create(flags)) & 1) standin_stream_destroy(stream);
  return stream;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = standin_counter("devices") >> device & 1;
  return sim::OK;
}

// torch would add the driver's log to its errors.
int cuLogsRegisterCallback() { return sim::INVALID_VALUE; }

}  // extern "C"
