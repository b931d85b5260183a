// NCCL's collectives, messages and groups.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "comms.h"

namespace sim {
namespace {

constexpr size_t TREE_BELOW = 64 << 10;

// One launch of a plan.
struct Kernel {
  std::vector<TransferPtr> transfers;
  std::vector<std::function<void()>> finish;
};

// The calls of one group on one communicator: they run at once.
struct Plan {
  Stream* stream;
  std::string name;
  std::vector<Span> spans, to_self, from_self;
  std::vector<std::function<void(Kernel&)>> calls;
};

thread_local int depth, group_status;
thread_local std::map<Comm*, Plan> group;

TransferPtr add(Kernel& kernel, bool send, int peer, Route route, Signature call, Span span) {
  kernel.transfers.push_back(std::make_shared<Transfer>(Transfer{send, peer, route, call, span}));
  return kernel.transfers.back();
}

Kernel build(const Plan& plan) {
  Kernel kernel;
  for (auto& call : plan.calls) call(kernel);
  for (size_t i = 0; i < plan.to_self.size(); i++) {
    Span from = plan.to_self[i], to = plan.from_self[i];
    kernel.finish.push_back([=] { memmove(to.data(), from.data(), to.size); });
  }
  return kernel;
}

// Revoking raises the abort flag only for a moment, so a thread that sleeps can miss it.
bool is_interrupted(Comm* comm) {
  return comm->ended || (comm->revoked && !(comm->blocking && option("STANDIN_MISSES_REVOKE")));
}

int interruption(Comm* comm) {
  if (!comm->ended || !comm->blocking) return refuse(INTERNAL_ERROR, "a call was interrupted");
  return fault("a communicator was ended while a thread was inside it"), CUDA_ERROR;
}

// The first use of a route blocks the host until the peer makes its matching call.
int connect(Lock& lock, Comm* comm, const std::vector<TransferPtr>& all) {
  auto ready = [&](auto& transfer) { return is_connected(comm, *transfer); };
  auto lost = [&](auto& one) { return !ready(one) && comm->links[one->peer].closed; };
  if (is_interrupted(comm)) return interruption(comm);
  bool any_new = false;
  for (auto& transfer : all) any_new |= announce(comm, *transfer);
  if (!any_new) return 0;
  counter("connects")++;
  block(lock, [&] {
    return is_interrupted(comm) || std::all_of(all.begin(), all.end(), ready) ||
           (!option("STANDIN_SILENT") && std::any_of(all.begin(), all.end(), lost));
  });
  if (is_interrupted(comm)) return interruption(comm);
  if (std::all_of(all.begin(), all.end(), ready)) return 0;
  return refuse(REMOTE_ERROR, "a peer closed its connection");
}

void prepare(Comm* comm, const Plan& plan, const OpPtr& op) {
  if (comm->freed) fault("a graph was launched after its communicator was freed");
  op->aborted = comm->aborted;
  op->after.push_back(std::exchange(comm->last, op));  // one at a time, whatever their streams
  if (comm->ended) return;
  Kernel kernel = build(plan);
  for (auto& transfer : kernel.transfers) {
    transfer->op = op;
    auto& lane = comm->links[transfer->peer].lanes[transfer->lane()];
    (transfer->send ? lane.sends : lane.recvs).push_back(transfer);
  }
  op->step = [comm, kernel] {
    if (int status = injected("kernel")) comm->error = status;
    if (comm->error || comm->revoked) return false;
    bool done = true;
    for (auto& transfer : kernel.transfers) {
      if (!transfer->running) start(comm, *transfer);
      done &= transfer->done;
    }
    if (done)
      for (auto& write : kernel.finish) write();
    return done;
  };
}

// What a graph holds, for as long as it or an executable of it lives.
std::shared_ptr<Comm> hold(Comm* comm) {
  comm->graphs++;
  return {comm, [](Comm* comm) {
    if (comm->freed) fault("a graph outlived its communicator, and NCCL wrote to freed memory");
    comm->graphs--;
    notify();
  }};
}

int launch_plan(Lock& lock, Comm* comm, const Plan& plan) {
  if (int status = connect(lock, comm, build(plan).transfers)) return status;
  // A non-blocking launch comes as late as it can, after whatever the caller enqueues unpolled.
  if (comm->busy) block(lock, [&] { return comm->polled || is_interrupted(comm); });
  if (is_interrupted(comm)) return interruption(comm);
  auto held = is_capturing(plan.stream) ? hold(comm) : nullptr;
  if (!held && comm->graphs) check_unsafe();  // NCCL queries an event of its own
  Work work{plan.name, plan.spans, [comm, plan, held](auto& op) { prepare(comm, plan, op); }};
  int status = launch(lock, plan.stream, work, [&] { return is_interrupted(comm); });
  if (status == NOT_READY) return interruption(comm);
  if (status) return refuse(CUDA_ERROR, "a launch met CUDA error " + std::to_string(status));
  counter("launch")++;
  return progress(), 0;  // a peer may be waiting for it already
}

int end_plan(Lock& lock, Comm* comm, const Plan& plan) {
  if (plan.to_self.size() != plan.from_self.size())
    return refuse(INVALID_USAGE, "a send to this rank needs its receive in the same group");
  for (size_t i = 0; i < plan.to_self.size(); i++)
    if (plan.to_self[i].size != plan.from_self[i].size)
      return refuse(INVALID_USAGE, "a send to this rank differs in size");
  return run_job(lock, comm, [=](Lock& lock) { return launch_plan(lock, comm, plan); });
}

int end_group(Lock& lock) {
  if (depth == 0) return refuse(INVALID_USAGE, "ncclGroupEnd has no ncclGroupStart");
  if (--depth) return 0;
  int status = std::exchange(group_status, 0);
  for (auto& [comm, plan] : std::exchange(group, {}))
    if (!status || status == IN_PROGRESS) status = end_plan(lock, comm, plan);
  return status;
}

template <class Extend>
int add_call(const std::string& name, Comm* comm, Signature call, uintptr_t handle, Extend extend) {
  if (int status = check(name, comm)) return status;
  if (comm->finalized)
    return refuse(INVALID_USAGE, name + ": the communicator was revoked or finalized");
  if (int status = check_ready(comm)) return status;
  if (call.type < I8 || call.type > BF16 || call.reduction < SUM || call.reduction > AVG ||
      call.root < 0 || call.root >= comm->size)
    return refuse(INVALID_ARGUMENT, name + ": bad type, reduction, root or peer");
  if (!call.count) return 0;  // empty calls are dropped
  OnDevice there(comm);
  Stream* stream = find_stream(handle);
  if (!stream) return CUDA_ERROR;
  if (group.count(comm) && group[comm].stream != stream)
    return refuse(INVALID_USAGE, "a group on several streams is not simulated");
  Plan& plan = group[comm];
  plan.stream = stream;
  plan.name = name;
  snprintf(call.call, sizeof call.call, "%s", name.c_str());
  return extend(plan, call);
}

// Checks a call, and has `extend` add it to the open group or to one of its own.
template <class Extend>
int call(const char* name, Comm* comm, Signature signature, uintptr_t stream, Extend extend) {
  if (instant) return 0;
  Lock lock = enter();
  counter(name)++;
  depth++;
  int status = add_call(name, comm, signature, stream, extend);
  if (status) group_status = status;
  int ended = end_group(lock);
  return status ? status : ended;
}

int message(bool send, uintptr_t buffer, size_t count, int type, int peer, Comm* comm,
            uintptr_t stream) {
  const char* name = send ? "ncclSend" : "ncclRecv";
  return call(name, comm, {"", type, SUM, peer, count}, stream, [&](Plan& plan, auto&) -> int {
    Span span;
    if (!resolve(name, buffer, count * size_of(type), !send, &span)) return CUDA_ERROR;
    for (auto& other : plan.spans)
      if (conflict(span, other))
        return fault("race: the messages of one group overlap"), CUDA_ERROR;
    plan.spans.push_back(span);
    if (peer == comm->rank) return (send ? plan.to_self : plan.from_self).push_back(span), 0;
    plan.calls.push_back([=](Kernel& kernel) {
      Route route = send ? SENDING : RECEIVING;
      TransferPtr transfer = add(kernel, send, peer, route, {"message", type, 0, 0, count}, span);
      if (!send)
        kernel.finish.push_back([=] { memcpy(span.data(), transfer->bytes.data(), span.size); });
    });
    return 0;
  });
}

void reduce_into(const Span& out, std::vector<std::string>& parts, const Signature& call) {
  // NCCL averages floats by scaling each input first, with a factor rounded to their type.
  for (auto& part : parts)
    if (call.reduction == AVG) scale(part.data(), call.count, call.type, 1.0 / parts.size());
  for (size_t rank = 1; rank < parts.size(); rank++)
    combine(parts[0].data(), parts[rank].data(), call.count, call.type, call.reduction);
  memcpy(out.data(), parts[0].data(), out.size);
}

enum Collective { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST };

// Every rank exchanges a part, if only an empty one, with every other, so each call is compared.
void add_collective(Kernel& kernel, Collective kind, Comm* comm, Signature call, Span in,
                    Span out) {
  size_t row = call.count * size_of(call.type);
  Route route = kind == ALL_REDUCE && row < TREE_BELOW ? TREE : RING;
  auto part_for = [=](int peer) {
    if (kind == REDUCE_SCATTER) return Span{in.block, in.offset + peer * row, row};
    return kind == REDUCE && peer != call.root ? Span{} : in;
  };
  std::vector<TransferPtr> received(comm->size);
  for (int peer = 0; peer < comm->size; peer++)
    if (peer != comm->rank) {
      add(kernel, true, peer, route, call, part_for(peer));
      received[peer] = add(kernel, false, peer, route, call, {});
    }
  if (out.size) kernel.finish.push_back([=] {
    Span own = part_for(comm->rank);
    std::vector<std::string> parts;
    for (auto& transfer : received)
      if (transfer) parts.push_back(std::move(transfer->bytes));
      else parts.emplace_back(own.data(), own.data() + own.size);
    if (kind == BROADCAST) memcpy(out.data(), parts[call.root].data(), row);
    else if (kind != ALL_GATHER) reduce_into(out, parts, call);
    else
      for (int peer = 0; peer < comm->size; peer++)
        memcpy(out.data() + peer * row, parts[peer].data(), row);
  });
}

int collective(Collective kind, const char* name, uintptr_t from, uintptr_t to, Signature given,
               Comm* comm, uintptr_t stream) {
  return call(name, comm, given, stream, [&](Plan& plan, const Signature& call) -> int {
    if (call.reduction == AVG && call.type < F16)
      return refuse(INVALID_USAGE, "an average of integers is not simulated");
    size_t row = call.count * size_of(call.type);
    int rank = comm->rank, size = comm->size;
    bool root = rank == call.root;
    size_t reads = kind == REDUCE_SCATTER ? row * size : kind == BROADCAST && !root ? 0 : row;
    size_t writes = kind == ALL_GATHER ? row * size : kind == REDUCE && !root ? 0 : row;
    if (kind == BROADCAST && root && from == to) writes = 0;
    Span in, out;
    if (!resolve(name, from, reads, false, &in) || !resolve(name, to, writes, true, &out))
      return CUDA_ERROR;
    bool in_place = from + (kind == REDUCE_SCATTER) * rank * row ==
                    to + (kind == ALL_GATHER) * rank * row;
    if (reads && writes && from < to + writes && to < from + reads && !in_place)
      return fault(name + std::string("'s buffers overlap, and not in place")), CUDA_ERROR;
    plan.spans.insert(plan.spans.end(), {in, out});
    plan.calls.push_back([=](Kernel& to) { add_collective(to, kind, comm, call, in, out); });
    return 0;
  });
}

}  // namespace
}  // namespace sim

using namespace sim;

extern "C" {

int ncclGroupStart() { return instant ? 0 : (depth++, 0); }

int ncclGroupEnd() {
  if (instant) return 0;
  Lock lock = enter();
  return end_group(lock);
}

int ncclSend(uintptr_t from, size_t count, int type, int peer, Comm* comm, uintptr_t stream) {
  return message(true, from, count, type, peer, comm, stream);
}

int ncclRecv(uintptr_t to, size_t count, int type, int peer, Comm* comm, uintptr_t stream) {
  return message(false, to, count, type, peer, comm, stream);
}

int ncclAllReduce(uintptr_t from, uintptr_t to, size_t count, int type, int op, Comm* comm,
                  uintptr_t stream) {
  return collective(ALL_REDUCE, __func__, from, to, {"", type, op, 0, count}, comm, stream);
}

int ncclReduce(uintptr_t from, uintptr_t to, size_t count, int type, int op, int root, Comm* comm,
               uintptr_t stream) {
  return collective(REDUCE, __func__, from, to, {"", type, op, root, count}, comm, stream);
}

int ncclReduceScatter(uintptr_t from, uintptr_t to, size_t count, int type, int op, Comm* comm,
                      uintptr_t stream) {
  return collective(REDUCE_SCATTER, __func__, from, to, {"", type, op, 0, count}, comm, stream);
}

int ncclAllGather(uintptr_t from, uintptr_t to, size_t count, int type, Comm* comm,
                  uintptr_t stream) {
  return collective(ALL_GATHER, __func__, from, to, {"", type, SUM, 0, count}, comm, stream);
}

int ncclBroadcast(uintptr_t from, uintptr_t to, size_t count, int type, int root, Comm* comm,
                  uintptr_t stream) {
  return collective(BROADCAST, __func__, from, to, {"", type, SUM, root, count}, comm, stream);
}

int ncclBcast(uintptr_t buffer, size_t count, int type, int root, Comm* comm, uintptr_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

}  // extern "C"
