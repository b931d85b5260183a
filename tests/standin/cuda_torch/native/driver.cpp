// What torch needs of the driver, beyond what the stand-in's has.
#include "device.h"

extern "C" {

long standin_counter(const char* name);

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = standin_counter("devices") >> device & 1;
  return sim::OK;
}

// torch would add the driver's log to its errors.
int cuLogsRegisterCallback() { return sim::INVALID_VALUE; }

}  // extern "C"
