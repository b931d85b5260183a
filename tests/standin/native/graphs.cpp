// Captured graphs: their launches, and the user objects that live as long as they do.
#include <thread>

#include "state.h"

namespace sim {
namespace {

struct UserObject {
  std::weak_ptr<void> object;
  std::vector<std::shared_ptr<void>> references;  // the program's own
};
auto& user_objects = *new std::map<uintptr_t, UserObject>;

int release(UserObject* user, unsigned count) {
  if (!user || !count || count > user->references.size()) return INVALID_VALUE;
  return user->references.resize(user->references.size() - count), OK;
}

void replay(Graph& graph, Stream* stream) {
  OpPtr start = marker(stream, {graph.last});  // an executable's launches never overlap
  std::vector<OpPtr> ops;
  for (Node& node : graph.nodes) {
    OpPtr op = make_op(node.work);
    op->after.push_back(start);
    for (auto [lane, index] : node.after) op->after.push_back(ops[index]);
    enqueue(graph.lanes[node.lane], op);
    ops.push_back(op);
  }
  graph.last = marker(stream, ops);
  graph.last->step = [objects = graph.objects] { return true; };  // they live until it has run
  occupy(graph.last);
}

}  // namespace
}  // namespace sim

using namespace sim;

extern "C" {

int standin_graph_instantiate(uintptr_t* executable, uintptr_t handle) {
  Lock lock = enter();
  Graph* source = lookup(state.graphs, handle);
  if (!source) return INVALID_VALUE;
  Graph& graph = state.executables[*executable = ++state.serial] = *source;
  for (Stream*& lane : graph.lanes) lane = new Stream{graph.device, false};
  for (Node& node : graph.nodes)
    for (Span& span : node.work.spans)
      span.kept = span.block && graph.id < span.block->pooled && span.block->pooled < graph.ended;
  return OK;
}

int standin_graph_launch(uintptr_t executable, uintptr_t handle) {
  Lock lock = enter();
  Stream* stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  if (int status = check_use(stream)) return status;
  if (stream->capture) return spoil(*stream->capture, CAPTURE_UNSUPPORTED);
  admit(lock, stream->device);
  Graph* graph = lookup(state.executables, executable);
  if (!graph || graph->device != stream->device) return INVALID_VALUE;
  for (Node& node : graph->nodes)
    for (Span& span : node.work.spans) {
      Allocation* now = span.block ? find(span.block->address) : nullptr;
      if (span.block && !span.kept && (!now || now->block != span.block))
        return fault("a graph's " + node.work.name + " uses memory that is freed");
    }
  counter("replays")++;
  replay(*graph, stream);
  return progress(), state.status;  // a peer may be waiting for it already
}

int cuGraphDestroy(uintptr_t graph) {
  if (forked) return OK;
  Lock lock = enter();
  return state.graphs.erase(graph) ? OK : INVALID_VALUE;
}

int cuGraphExecDestroy(uintptr_t executable) {
  if (forked) return OK;
  Lock lock = enter();
  Graph* graph = lookup(state.executables, executable);
  if (!graph) return INVALID_VALUE;
  // The host may now wait for a destructor, which no call of CUDA's would show.
  if (graph->last && !graph->objects.empty()) want(graph->last);
  state.executables.erase(executable);
  return progress(), OK;
}

int cuUserObjectCreate(uintptr_t* handle, void* pointer, void (*destroy)(void*), unsigned count,
                       unsigned flags) {
  if (!destroy || !count || flags != 1) return INVALID_VALUE;
  Lock lock = enter();
  std::shared_ptr<void> object(pointer, [destroy](void* pointer) {
    std::thread([=] { in_destructor = true, destroy(pointer); }).detach();
  });
  user_objects[*handle = ++state.serial] = {object, std::vector(count, object)};
  return OK;
}

int cuUserObjectRelease(uintptr_t handle, unsigned count) {
  Lock lock = enter();
  return release(lookup(user_objects, handle), count);
}

int cuGraphRetainUserObject(uintptr_t graph_handle, uintptr_t handle, unsigned count,
                            unsigned moves) {
  Lock lock = enter();
  Graph* graph = lookup(state.captures, graph_handle) ?: lookup(state.graphs, graph_handle);
  UserObject* user = lookup(user_objects, handle);
  if (!graph || !user || user->object.expired() || !count || moves > 1) return INVALID_VALUE;
  std::shared_ptr<void> object = user->object.lock();
  if (int status = moves ? release(user, count) : OK) return status;
  return graph->objects.push_back(object), OK;
}

}  // extern "C"
