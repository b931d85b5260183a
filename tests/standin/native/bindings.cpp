// Replacements for the C functions that CuPy's compiled modules import from its runtime and driver
// modules, under the same names. Each ignores Cython's dispatch flag.
#include <Python.h>

#include "device.h"

namespace {

PyObject* (*check_status)(int, int);

template <class Call>
PyObject* unlocked(Call call) {
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = call();
  Py_END_ALLOW_THREADS
  return check_status(status, 0);  // None, or CuPy's own exception
}

// For a call that gives its result through a pointer. Cython looks for an exception after a 0.
template <class Result, class Call>
Result result_of(Call call) {
  Result result{};
  PyObject* none = unlocked([&] { return call(&result); });
  Py_XDECREF(none);
  return none ? result : Result{};
}

intptr_t allocate(size_t size, bool pinned) {
  return result_of<uintptr_t>([=](auto* to) { return standin_allocate(to, size, pinned); });
}

struct OptionalMode {
  int given, mode;
};

}  // namespace

#define CHECKED(call) unlocked([=] { return call; })

extern "C" {

void standin_bind(PyObject* (*check)(int, int)) { check_status = check; }

int cupy_getDevice() { return standin_get_device(); }
int cupy_getDeviceCount() {
  int count = standin_device_count();
  return count ? count : (check_status(sim::NO_DEVICE, 0), -1);
}
int cupy_deviceGetAttribute() { return 0; }
int cupy_deviceCanAccessPeer() { return 0; }
intptr_t cupy_ctxGetCurrent() { return standin_has_context(); }
PyObject* cupy_setDevice(int device) { return CHECKED(standin_set_device(device)); }
PyObject* cupy__ensure_context() { return cupy_setDevice(standin_get_device()); }
PyObject* cupy_deviceSynchronize() { return CHECKED(standin_device_synchronize()); }

intptr_t cupy_malloc(size_t size) { return allocate(size, false); }
intptr_t cupy_hostAlloc(size_t size) { return allocate(size, true); }
PyObject* cupy_free(intptr_t address) { return CHECKED(standin_free(address)); }
PyObject* cupy_freeHost(intptr_t address) { return cupy_free(address); }

int cupy_pointerGetMemoryType(intptr_t address) {
  int device = standin_memory_device(address);
  return device >= 0 ? 2 : device == -1;
}

PyObject* cupy_pointerGetAttributes(intptr_t address) {
  PyObject* runtime = PyImport_ImportModule("cupy_backends.cuda.api.runtime");
  PyObject* attributes =
      PyObject_CallMethod(runtime, "PointerAttributes", "inni", standin_memory_device(address),
                          address, address, cupy_pointerGetMemoryType(address));
  Py_DECREF(runtime);
  return attributes;
}

PyObject* cupy_memcpyAsync(intptr_t dst, intptr_t src, size_t size, int, intptr_t stream) {
  return CHECKED(standin_memcpy(dst, src, size, stream));
}
PyObject* cupy_memcpy(intptr_t dst, intptr_t src, size_t size) {
  return unlocked([=] {
    int status = standin_memcpy(dst, src, size, 0);
    bool on_device = standin_memory_device(dst) >= 0 && standin_memory_device(src) >= 0;
    return status || on_device ? status : standin_stream_wait(0, true);
  });
}
PyObject* cupy_memsetAsync(intptr_t dst, int value, size_t size, intptr_t stream) {
  return CHECKED(standin_memset(dst, value, size, stream));
}
PyObject* cupy_memset(intptr_t dst, int value, size_t size) {
  return cupy_memsetAsync(dst, value, size, 0);
}

intptr_t cupy_streamCreate() { return standin_stream_create(0); }
intptr_t cupy_streamCreateWithFlags(unsigned flags) { return standin_stream_create(flags); }
intptr_t cupy_streamCreateWithPriority(unsigned flags) { return standin_stream_create(flags); }
PyObject* cupy_streamDestroy(intptr_t stream) { return CHECKED(standin_stream_destroy(stream)); }
PyObject* cupy_streamQuery(intptr_t stream) {
  return PyLong_FromLong(standin_stream_wait(stream, false));
}
PyObject* cupy_streamSynchronize(intptr_t stream) {
  return CHECKED(standin_stream_wait(stream, true));
}
PyObject* cupy_streamWaitEvent(intptr_t stream, intptr_t event) {
  return CHECKED(standin_stream_wait_event(stream, event));
}

intptr_t cupy_eventCreate() { return standin_event_create(); }
intptr_t cupy_eventCreateWithFlags(unsigned flags) {
  return standin_event_create_with_flags(flags);
}
PyObject* cupy_eventDestroy(intptr_t event) { return CHECKED(standin_event_destroy(event)); }
PyObject* cupy_eventRecord(intptr_t event, intptr_t stream) {
  return CHECKED(standin_event_record(event, stream));
}
PyObject* cupy_eventQuery(intptr_t event) {
  return PyLong_FromLong(standin_event_wait(event, false));  // with the GIL, as CuPy's is
}
PyObject* cupy_eventSynchronize(intptr_t event) { return CHECKED(standin_event_wait(event, true)); }
float cupy_eventElapsedTime(intptr_t start, intptr_t end) {
  return result_of<float>([=](auto* to) { return standin_event_elapsed(to, start, end); });
}

PyObject* cupy_streamBeginCapture(intptr_t stream, int, OptionalMode* optional) {
  return CHECKED(standin_capture_begin(stream, optional && optional->given ? optional->mode : 2));
}
intptr_t cupy_streamEndCapture(intptr_t stream) {
  return result_of<uintptr_t>([=](auto* to) { return standin_capture_end(stream, to); });
}
int cupy_streamIsCapturing(intptr_t stream) {
  return result_of<int>([=](int* status) {
    uintptr_t graph;
    int failure = standin_capture_info(stream, status, &graph);
    return failure ?: *status == 2 ? sim::CAPTURE_INVALIDATED : sim::OK;
  });
}
intptr_t cupy_graphInstantiate(intptr_t graph) {
  return result_of<uintptr_t>([=](auto* to) { return standin_graph_instantiate(to, graph); });
}
PyObject* cupy_graphUpload() { Py_RETURN_NONE; }
PyObject* cupy_graphLaunch(intptr_t executable, intptr_t stream) {
  return CHECKED(standin_graph_launch(executable, stream));
}
PyObject* cupy_graphDestroy(intptr_t graph) { return CHECKED(cuGraphDestroy(graph)); }
PyObject* cupy_graphExecDestroy(intptr_t graph) { return CHECKED(cuGraphExecDestroy(graph)); }

}  // extern "C"
