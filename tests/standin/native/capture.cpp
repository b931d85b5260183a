// Stream capture, and what it forbids.
#include <unistd.h>

#include <utility>

#include "state.h"

namespace sim {
namespace {

enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };
thread_local int thread_mode = GLOBAL;

template <class Test>
int spoil_those(int status, Test test) {
  int result = OK;
  for (auto& [id, capture] : state.captures)
    if (test(capture)) result = spoil(capture, status);
  return result;
}

// The legacy stream would have to wait for a blocking stream that is being captured.
bool excludes(const Graph& capture, Stream* stream) {
  if (stream != default_stream(capture.device)) return false;
  for (Stream* lane : capture.lanes)
    if (lane->blocking) return true;
  return false;
}

void add_lane(Graph& capture, Stream* stream) {
  stream->capture = &capture;
  stream->lane = capture.lanes.size();
  stream->frontier.clear();
  capture.lanes.push_back(stream);
}

bool is_joined(const Graph& capture) {
  for (size_t i = 0; i < capture.nodes.size(); i++)
    if (!covers(capture.lanes[0]->frontier, capture.nodes[i].lane, i)) return false;
  return true;
}

}  // namespace

bool is_capturing(Stream* stream) { return stream->capture; }
int spoil(Graph& capture, int status) { return capture.invalid = true, status; }

int check_unsafe() {
  if (thread_mode == RELAXED) return OK;
  return spoil_those(CAPTURE_UNSUPPORTED, [](Graph& capture) {
    if (capture.thread == gettid()) return capture.mode != RELAXED;
    return capture.mode == GLOBAL && thread_mode == GLOBAL;
  });
}

int check_use(Stream* stream) {
  if (stream->capture) return stream->capture->invalid ? CAPTURE_INVALIDATED : OK;
  return spoil_those(CAPTURE_IMPLICIT, [&](Graph& capture) { return excludes(capture, stream); });
}

int check_wait(Stream* stream) {
  if (stream->capture) return spoil(*stream->capture, CAPTURE_UNSUPPORTED);
  return check_use(stream) ?: check_unsafe();
}

int check_wait(const Event& event) {
  if (!event.graph) return check_unsafe();
  Graph* capture = lookup(state.captures, event.graph);
  return capture ? spoil(*capture, CAPTURED_EVENT) : CAPTURED_EVENT;
}

int check_device_wait() {
  auto is_here = [](Graph& capture) { return capture.device == current_device(); };
  return spoil_those(CAPTURE_UNSUPPORTED, is_here) ?: check_unsafe();
}

int capture_work(Stream* stream, const Work& work) {
  auto& nodes = stream->capture->nodes;
  nodes.push_back({work, stream->lane, stream->frontier});
  stream->frontier[stream->lane] = nodes.size() - 1;
  return state.status;
}

int capture_wait(Stream* stream, const Event& event) {
  if (!event.graph) return event.op ? spoil(*stream->capture, CAPTURE_ISOLATION) : OK;
  Graph* capture = lookup(state.captures, event.graph);
  if (!capture) return INVALID_VALUE;
  if (capture->invalid) return CAPTURE_INVALIDATED;
  if (stream == default_stream(stream->device)) return spoil(*capture, CAPTURE_IMPLICIT);
  if (!stream->capture) add_lane(*capture, stream);
  if (stream->capture != capture) return spoil(*stream->capture, spoil(*capture, CAPTURE_MERGE));
  return join(stream->frontier, event.frontier), OK;
}

}  // namespace sim

using namespace sim;

extern "C" {

int standin_capture_begin(uintptr_t handle, int mode) {
  Lock lock = enter();
  Stream* stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  if (mode < GLOBAL || mode > RELAXED) return INVALID_VALUE;
  if (instant || stream == default_stream(stream->device)) return CAPTURE_UNSUPPORTED;
  if (stream->capture) return ILLEGAL_STATE;
  uintptr_t id = ++state.serial;
  return add_lane(state.captures[id] = {id, stream->device, mode, gettid()}, stream), OK;
}

int standin_capture_end(uintptr_t handle, uintptr_t* graph) {
  Lock lock = enter();
  *graph = 0;
  Stream* stream = any_stream(handle);
  if (!stream) return INVALID_HANDLE;
  if (!stream->capture) return ILLEGAL_STATE;
  Graph& capture = *stream->capture;
  if (stream->lane) return spoil(capture, CAPTURE_UNMATCHED);
  int status = capture.mode != RELAXED && capture.thread != gettid() ? CAPTURE_WRONG_THREAD
               : capture.invalid                                     ? CAPTURE_INVALIDATED
               : is_joined(capture)                                  ? OK
                                                                     : CAPTURE_UNJOINED;
  for (Stream* lane : capture.lanes) lane->capture = nullptr;
  capture.ended = ++state.serial;
  auto entry = state.captures.extract(capture.id);
  if (!status) *graph = capture.id, state.graphs.insert(std::move(entry));
  return status;
}

// The status is 0 for no capture, 1 for an open one and 2 for one that is spoiled.
int standin_capture_info(uintptr_t handle, int* status, uintptr_t* graph) {
  *status = *graph = 0;
  if (instant) return OK;
  Lock lock = enter();
  Stream* stream = any_stream(handle);
  if (!stream) return INVALID_HANDLE;
  for (auto& [id, capture] : state.captures)
    if (excludes(capture, stream)) return CAPTURE_IMPLICIT;
  if (Graph* capture = stream->capture) *status = 1 + capture->invalid, *graph = capture->id;
  return OK;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  if (*mode < GLOBAL || *mode > RELAXED) return INVALID_VALUE;
  return std::swap(thread_mode, *mode), OK;
}

}  // extern "C"
