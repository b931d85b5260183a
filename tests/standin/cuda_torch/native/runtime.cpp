// The CUDA runtime, as far as torch uses it, on the stand-in's device and driver.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "device.h"

namespace {

constexpr size_t MEMORY = size_t(16) << 30;
constexpr cudaError_t NO_KERNEL = cudaErrorNoKernelImageForDevice;

thread_local cudaError_t last_error;

// The runtime and the driver give the same numbers to the errors that the stand-in has.
cudaError_t result(int status) {
  if (status && status != cudaErrorNotReady) last_error = cudaError_t(status);
  return cudaError_t(status);
}

// Unlike the driver, the runtime gives a thread its context when it needs one.
int make_context() { return standin_set_device(standin_get_device()); }

uintptr_t id(const void* handle) { return uintptr_t(handle); }

template <class Handle>
cudaError_t give(Handle* to, uintptr_t made) {
  *to = Handle(made);
  return result(made ? cudaSuccess : cudaErrorMemoryAllocation);
}

}  // namespace

extern "C" {

uintptr_t standin_pool_malloc(size_t size, uintptr_t stream);
void standin_pool_free(uintptr_t address);
int cuInit(unsigned flags);
int cuDriverGetVersion(int* version);
int cuDeviceGetUuid_v2(cudaUUID_t* uuid, int device);
int cuGetErrorName(int status, const char** name);
int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
int cuStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
int cuStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                              unsigned long long* capture, cudaGraph_t* graph,
                              const cudaGraphNode_t** nodes, size_t* count);

// Errors

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* name = nullptr;
  cuGetErrorName(error, &name);
  return name ? name : "an unknown error";
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == NO_KERNEL ? "this " STANDIN_NO_KERNEL : cudaGetErrorName(error);
}

// Kernels, which torch registers as it loads, and can't launch

void* __cudaRegisterFatBinary(void* binary) { return binary; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
int __cudaPushCallConfiguration() { return result(NO_KERNEL); }  // the launch is then skipped

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return result(NO_KERNEL);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return result(NO_KERNEL);
}

// Devices

cudaError_t cudaDriverGetVersion(int* version) { return result(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = standin_get_device(), cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return result(standin_set_device(device)); }
cudaError_t cudaDeviceSynchronize() { return result(standin_device_synchronize()); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = standin_device_count();
  return result(cuInit(0));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "stand-in");
  properties->major = 9;
  properties->totalGlobalMem = MEMORY;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int& limit : properties->maxGridSize) limit = 65535;
  for (int& limit : properties->maxThreadsDim) limit = 1024;
  return result(cuDeviceGetUuid_v2(&properties->uuid, device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMemoryPoolsSupported;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (found)
    *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** address, size_t size) {
  return result(standin_allocate((uintptr_t*)address, size, false));
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return result(standin_allocate((uintptr_t*)address, size, true));
}

cudaError_t cudaFree(void* address) {
  return result(address ? standin_free(id(address)) : make_context());
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = MEMORY;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  int device = standin_memory_device(id(address));
  *attributes = {};
  attributes->device = device;
  attributes->type = device >= 0    ? cudaMemoryTypeDevice
                     : device == -1 ? cudaMemoryTypeHost
                                    : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return result(standin_memcpy(id(to), id(from), size, id(stream)));
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return result(standin_memset(id(to), value, size, id(stream)));
}

// The pool of PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync, which keeps nothing

cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t stream) {
  return give(address, standin_pool_malloc(size, id(stream)));
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t) {
  return standin_pool_free(id(address)), cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { return give(pool, 1); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return give(stream, standin_stream_create(flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return result(standin_stream_destroy(id(stream)));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return result(standin_stream_wait(id(stream), false));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return result(standin_stream_wait(id(stream), true));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return result(standin_stream_wait_event(id(stream), id(event)));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return give(event, standin_event_create_with_flags(flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return result(standin_event_destroy(id(event))); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return result(standin_event_record(id(event), id(stream)));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? result(cudaErrorNotSupported) : cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return result(standin_event_wait(id(event), false));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return result(standin_event_wait(id(event), true));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return result(standin_event_elapsed(milliseconds, id(start), id(end)));
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return result(cuThreadExchangeStreamCaptureMode(mode));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return result(make_context() ?: cuStreamIsCapturing(stream, status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* capture, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData**,
                                     size_t* count) {
  if (int failed = make_context()) return result(failed);
  return result(cuStreamGetCaptureInfo_v2(stream, status, capture, graph, nodes, count));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return result(standin_capture_begin(id(stream), mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return result(standin_capture_end(id(stream), (uintptr_t*)graph));
}

// torch asks only so as to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t* nodes, size_t* count) {
  return *count = 1, result(nodes ? cudaErrorNotSupported : cudaSuccess);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  return result(standin_graph_instantiate((uintptr_t*)made, id(graph)));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return result(standin_graph_launch(id(graph), id(stream)));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return result(cuGraphDestroy(id(graph))); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return result(cuGraphExecDestroy(id(graph)));
}

}  // extern "C"
