// Streams and events.
#include <utility>

#include "state.h"

namespace sim {

Stream* default_stream(int device) {
  return &state.defaults.insert({device, {device, true}}).first->second;
}

Stream* find_stream(uintptr_t handle) {
  touch(current_device());
  if (handle <= 1) return default_stream(current_device());
  if (handle == 2) {
    thread_local std::map<int, Stream*> own;
    if (!own[current_device()])
      state.streams[++state.serial] = own[current_device()] = new Stream{current_device(), true};
    return own[current_device()];
  }
  auto found = state.streams.find(handle);
  if (found == state.streams.end() || found->second->destroyed) fault("the stream was destroyed");
  else if (found->second->device != current_device()) fault("the stream is another device's");
  else return found->second;
  return nullptr;
}

Stream* any_stream(uintptr_t handle) {
  Stream** own = lookup(state.streams, handle);
  return own ? *own : find_stream(handle);
}

}  // namespace sim

using namespace sim;

extern "C" {

uintptr_t standin_stream_create(unsigned flags) {
  Lock lock = enter();
  touch(current_device());
  counter("streams")++;
  state.serial |= 1;  // a real handle is a pointer, and torch takes an odd one for an index
  state.streams[++state.serial] = new Stream{current_device(), !(flags & 1)};
  return state.serial;
}

int standin_stream_destroy(uintptr_t handle) {
  if (forked) return OK;
  Lock lock = enter();
  if (!state.streams.count(handle) || state.streams[handle]->destroyed) return INVALID_HANDLE;
  counter("streams")--;
  return state.streams[handle]->destroyed = true, OK;
}

int standin_stream_wait(uintptr_t handle, int blocking) {
  if (instant) return OK;
  Lock lock = enter();
  counter(blocking ? "synchronize" : "queries")++;
  Stream* stream = any_stream(handle);
  if (!stream) return INVALID_HANDLE;
  await_context(lock, stream->device);
  if (int status = check_wait(stream)) return status;
  return wait(lock, marker(stream), blocking);
}

int standin_stream_wait_event(uintptr_t handle, uintptr_t event_handle) {
  if (instant) return OK;
  Lock lock = enter();
  await_context(lock, current_device());
  Stream* stream = find_stream(handle);
  Event* event = lookup(state.events, event_handle);
  if (!stream || !event) return INVALID_HANDLE;
  if (int status = check_use(stream)) return status;
  if (stream->capture || event->graph) return capture_wait(stream, *event);
  return marker(stream, {event->op}), state.status;
}

uintptr_t standin_event_create() { return standin_event_create_with_flags(0); }

uintptr_t standin_event_create_with_flags(unsigned flags) {
  if (instant) return 1;
  Lock lock = enter();
  touch(current_device());
  counter("events")++;
  state.events[++state.serial] = {current_device(), !(flags & 2)};
  return state.serial;
}

int standin_event_destroy(uintptr_t event) {
  if (instant || forked) return OK;
  Lock lock = enter();
  if (!state.events.erase(event)) return INVALID_HANDLE;
  return counter("events")--, OK;
}

int standin_event_record(uintptr_t event_handle, uintptr_t handle) {
  if (instant) return OK;
  Lock lock = enter();
  await_context(lock, current_device());
  Stream* stream = find_stream(handle);
  Event* event = lookup(state.events, event_handle);
  if (!stream || !event || event->device != stream->device) return INVALID_HANDLE;
  if (int status = check_use(stream)) return status;
  counter("records")++;
  *event = {event->device, event->timed};
  if (stream->capture) event->graph = stream->capture->id, event->frontier = stream->frontier;
  else event->op = marker(stream);
  return state.status;
}

int standin_event_wait(uintptr_t handle, int blocking) {
  if (instant) return OK;
  Lock lock = enter();
  counter(blocking ? "synchronize" : "queries")++;
  if (Event* event = lookup(state.events, handle)) await_context(lock, event->device);
  Event* event = lookup(state.events, handle);  // it may have been destroyed meanwhile
  if (!event) return INVALID_HANDLE;
  if (int status = check_wait(*event)) return status;
  OpPtr op = event->op;
  // No real device is done by the first look, which comes straight after the launch.
  bool first = !blocking && !std::exchange(event->polled, true);
  if (first && op && !state.status && !covers(state.host, op->stream, op->id)) return NOT_READY;
  return wait(lock, op, blocking);
}

int standin_event_elapsed(float* milliseconds, uintptr_t start, uintptr_t end) {
  if (instant) return *milliseconds = 0, OK;
  Lock lock = enter();
  Event *first = lookup(state.events, start), *second = lookup(state.events, end);
  for (Event* event : {first, second}) {
    if (!event || !event->op || !event->timed) return INVALID_HANDLE;
    if (!event->op->done) return NOT_READY;
  }
  std::chrono::duration<float, std::milli> between = second->op->ended - first->op->ended;
  return *milliseconds = between.count(), OK;
}

}  // extern "C"
