// The driver's names for the device's functions. Unlike the runtime's, they make no context.
#include "device.h"

using namespace sim;

#define IN_CONTEXT(...) (need_context() ?: (__VA_ARGS__))

extern "C" {

int cuGetErrorName(int status, const char** name) {
  static const std::map<int, const char*> names{
      {0, "CUDA_SUCCESS"},
      {1, "CUDA_ERROR_INVALID_VALUE"},
      {2, "CUDA_ERROR_OUT_OF_MEMORY"},
      {3, "CUDA_ERROR_NOT_INITIALIZED"},
      {34, "CUDA_ERROR_STUB_LIBRARY"},
      {100, "CUDA_ERROR_NO_DEVICE"},
      {101, "CUDA_ERROR_INVALID_DEVICE"},
      {201, "CUDA_ERROR_INVALID_CONTEXT"},
      {400, "CUDA_ERROR_INVALID_HANDLE"},
      {401, "CUDA_ERROR_ILLEGAL_STATE"},
      {600, "CUDA_ERROR_NOT_READY"},
      {700, "CUDA_ERROR_ILLEGAL_ADDRESS"},
      {719, "CUDA_ERROR_LAUNCH_FAILED"},
      {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"},
      {900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
      {901, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"},
      {902, "CUDA_ERROR_STREAM_CAPTURE_MERGE"},
      {903, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED"},
      {904, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED"},
      {905, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION"},
      {906, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"},
      {907, "CUDA_ERROR_CAPTURED_EVENT"},
      {908, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD"},
      {999, "CUDA_ERROR_UNKNOWN"}};
  auto found = names.find(status);
  *name = found == names.end() ? nullptr : found->second;
  return *name ? OK : INVALID_VALUE;
}

int cuCtxSynchronize() { return IN_CONTEXT(standin_device_synchronize()); }

int cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  if (int status = need_context()) return status;
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return OK;
}

int cuStreamCreate(uintptr_t* stream, unsigned flags) {
  return IN_CONTEXT(*stream = standin_stream_create(flags), OK);
}
int cuStreamCreateWithPriority(uintptr_t* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}
int cuStreamDestroy_v2(uintptr_t stream) { return standin_stream_destroy(stream); }
int cuStreamQuery(uintptr_t stream) { return IN_CONTEXT(standin_stream_wait(stream, false)); }
int cuStreamSynchronize(uintptr_t stream) { return IN_CONTEXT(standin_stream_wait(stream, true)); }
int cuStreamWaitEvent(uintptr_t stream, uintptr_t event, unsigned) {
  return IN_CONTEXT(standin_stream_wait_event(stream, event));
}

int cuEventCreate(uintptr_t* event, unsigned flags) {
  return IN_CONTEXT(*event = standin_event_create_with_flags(flags), OK);
}
int cuEventDestroy_v2(uintptr_t event) { return standin_event_destroy(event); }
int cuEventRecord(uintptr_t event, uintptr_t stream) {
  return IN_CONTEXT(standin_event_record(event, stream));
}
int cuEventQuery(uintptr_t event) { return standin_event_wait(event, false); }
int cuEventSynchronize(uintptr_t event) { return standin_event_wait(event, true); }
int cuEventElapsedTime(float* milliseconds, uintptr_t start, uintptr_t end) {
  return standin_event_elapsed(milliseconds, start, end);
}
int cuEventElapsedTime_v2(float* milliseconds, uintptr_t start, uintptr_t end) {
  return standin_event_elapsed(milliseconds, start, end);
}

int cuMemAlloc_v2(uintptr_t* address, size_t size) {
  return IN_CONTEXT(size ? standin_allocate(address, size, false) : INVALID_VALUE);
}
int cuMemFree_v2(uintptr_t address) { return IN_CONTEXT(standin_free(address)); }
int cuMemcpyAsync(uintptr_t dst, uintptr_t src, size_t size, uintptr_t stream) {
  return IN_CONTEXT(standin_memcpy(dst, src, size, stream));
}
int cuMemcpyDtoDAsync_v2(uintptr_t dst, uintptr_t src, size_t size, uintptr_t stream) {
  return cuMemcpyAsync(dst, src, size, stream);
}
int cuMemsetD8Async(uintptr_t dst, unsigned char value, size_t size, uintptr_t stream) {
  return IN_CONTEXT(standin_memset(dst, value, size, stream));
}

int cuStreamBeginCapture_v2(uintptr_t stream, int mode) {
  return IN_CONTEXT(standin_capture_begin(stream, mode));
}
int cuStreamEndCapture(uintptr_t stream, uintptr_t* graph) {
  return IN_CONTEXT(standin_capture_end(stream, graph));
}
int cuStreamIsCapturing(uintptr_t stream, int* status) {
  uintptr_t graph;
  return IN_CONTEXT(standin_capture_info(stream, status, &graph));
}
int cuStreamGetCaptureInfo_v2(uintptr_t stream, int* status, uint64_t* id, uintptr_t* graph,
                              void** dependencies, size_t* count) {
  uintptr_t found = 0;
  if (int failure = IN_CONTEXT(standin_capture_info(stream, status, &found))) return failure;
  if (id) *id = found;
  if (graph) *graph = found;
  if (dependencies) *dependencies = nullptr;
  if (count) *count = 0;
  return OK;
}
int cuGraphInstantiateWithFlags(uintptr_t* executable, uintptr_t graph, unsigned long long) {
  return IN_CONTEXT(standin_graph_instantiate(executable, graph));
}
int cuGraphLaunch(uintptr_t executable, uintptr_t stream) {
  return IN_CONTEXT(standin_graph_launch(executable, stream));
}

}  // extern "C"
