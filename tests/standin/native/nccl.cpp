// NCCL's C interface, as far as CuPy's binding links against it.
#include <sys/random.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "links.h"

using namespace sim;

namespace {

enum { CUDA_ERROR = 1, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };

struct UniqueId {
  char bytes[128];
};

// The calls of one group on one communicator: they run at once.
struct Kernel {
  OpPtr op = std::make_shared<Op>();
  uintptr_t stream;
  std::vector<TransferPtr> transfers;
  std::vector<std::function<void()>> finish;
  std::vector<Span> to_self, from_self;
};

thread_local int depth, group_status;
thread_local std::map<Comm*, Kernel> group;

char last_error[1024];

int refuse(int status, const std::string& why) {
  snprintf(last_error, sizeof last_error, "%s", why.c_str());
  fprintf(stderr, "stand-in: %s\n", why.c_str());
  return status;
}

struct OnDevice {
  int home = current_device();
  explicit OnDevice(Comm* comm) { current_device() = comm->device; }
  ~OnDevice() { current_device() = home; }
};

TransferPtr add(Kernel& kernel, bool send, int peer, Lane lane, const Signature& call, Span span) {
  kernel.transfers.push_back(std::make_shared<Transfer>(Transfer{send, peer, lane, call, span}));
  return kernel.transfers.back();
}

// The first use of a connection blocks the host until the peer makes its matching call.
int connect(Lock& lock, Comm* comm, Kernel& kernel) {
  auto& all = kernel.transfers;
  auto ready = [&](auto& transfer) { return is_connected(comm, *transfer); };
  auto lost = [&](auto& transfer) { return !ready(transfer) && comm->links[transfer->peer].closed; };
  for (auto& transfer : all) announce(comm, *transfer);
  block(lock, [&] {
    return comm->ended || comm->revoked || std::all_of(all.begin(), all.end(), ready) ||
           (!option("STANDIN_SILENT") && std::any_of(all.begin(), all.end(), lost));
  });
  if (comm->ended) return fault("a communicator was ended while a thread was inside it"), CUDA_ERROR;
  if (comm->revoked) return refuse(3, "a connection was aborted");
  return std::all_of(all.begin(), all.end(), ready) ? 0 : REMOTE_ERROR;
}

int launch(Lock& lock, Comm* comm, Kernel kernel) {
  if (kernel.to_self.size() != kernel.from_self.size())
    return refuse(INVALID_USAGE, "a send to this rank needs its receive in the same group");
  for (size_t i = 0; i < kernel.to_self.size(); i++) {
    Span from = kernel.to_self[i], to = kernel.from_self[i];
    if (from.size != to.size) return refuse(INVALID_USAGE, "a send to this rank differs in size");
    kernel.finish.push_back([=] { memmove(to.data(), from.data(), to.size); });
  }
  auto unconnected = [&](auto& transfer) {
    return !comm->links[transfer->peer].lanes[transfer->lane].connected[transfer->send];
  };
  if (std::any_of(kernel.transfers.begin(), kernel.transfers.end(), unconnected))
    if (int status = connect(lock, comm, kernel)) return status;

  OnDevice there(comm);
  Stream* stream = find_stream(kernel.stream);
  if (!stream) return CUDA_ERROR;
  OpPtr op = std::move(kernel.op);
  op->aborted = comm->aborted;
  op->after.push_back(std::exchange(comm->last, op));  // one at a time, whatever their streams
  for (auto& transfer : kernel.transfers) {
    transfer->op = op;
    auto& lane = comm->links[transfer->peer].lanes[transfer->lane];
    (transfer->send ? lane.sends : lane.recvs).push_back(transfer);
  }
  op->step = [comm, kernel] {
    if (int status = injected("kernel")) comm->error = status;
    if (comm->error) return false;
    bool done = true;
    for (auto& transfer : kernel.transfers) {
      if (!transfer->running) start(comm, *transfer);
      done &= transfer->done;
    }
    if (done)
      for (auto& write : kernel.finish) write();
    return done;
  };
  counter("launch")++;
  if (enqueue(stream, op)) return CUDA_ERROR;
  return progress(), 0;  // a peer may be waiting for it already
}

int end_group(Lock& lock) {
  if (depth == 0) return refuse(INVALID_USAGE, "ncclGroupEnd has no ncclGroupStart");
  if (--depth) return 0;
  int status = std::exchange(group_status, 0);
  for (auto& [comm, kernel] : std::exchange(group, {}))
    if (!status) status = launch(lock, comm, std::move(kernel));
  return status;
}

int check(const char* name, Comm* comm) {
  if (!comm || comm->ended) return refuse(INVALID_ARGUMENT, name + std::string(": no communicator"));
  return injected(name);
}

// Checks a call, and has `build` add it to the open group or to one of its own.
int call(const char* name, Comm* comm, Signature signature, uintptr_t stream,
         const std::function<int(Kernel&, const Signature&)>& build) {
  Lock lock = enter();
  counter(name)++;
  depth++;
  int status = check(name, comm);
  if (!status && comm->finalized)
    status = refuse(INVALID_USAGE, name + std::string(": the communicator was revoked or finalized"));
  if (!status && (signature.type < I8 || signature.type > BF16 || signature.reduction < SUM ||
                  signature.reduction > AVG || signature.root < 0 || signature.root >= comm->size))
    status = refuse(INVALID_ARGUMENT, name + std::string(": bad type, reduction, root or peer"));
  if (!status && group.count(comm) && group[comm].stream != stream)
    status = refuse(INVALID_USAGE, "a group on several streams is not simulated");
  if (!status && signature.count) {  // empty calls are dropped
    OnDevice there(comm);
    Kernel& kernel = group[comm];
    kernel.stream = stream;
    kernel.op->name = name;
    snprintf(signature.call, sizeof signature.call, "%s", name);
    status = build(kernel, signature);
  }
  if (status) group_status = status;
  int ended = end_group(lock);
  return status ? status : ended;
}

int message(bool send, uintptr_t buffer, size_t count, int type, int peer, Comm* comm,
            uintptr_t stream) {
  const char* name = send ? "ncclSend" : "ncclRecv";
  return call(name, comm, {"", type, SUM, peer, count}, stream, [&](Kernel& kernel, auto&) -> int {
    Span span;
    if (!resolve(name, buffer, count * size_of(type), !send, &span)) return CUDA_ERROR;
    for (auto& other : kernel.op->spans)
      if (other.block == span.block && (other.write || span.write) &&
          other.offset < span.offset + span.size && span.offset < other.offset + other.size)
        return fault("race: the messages of one group overlap"), CUDA_ERROR;
    kernel.op->spans.push_back(span);
    if (peer == comm->rank) return (send ? kernel.to_self : kernel.from_self).push_back(span), 0;
    TransferPtr transfer = add(kernel, send, peer, MESSAGES, {"message", type, 0, 0, count}, span);
    if (!send) kernel.finish.push_back([=] { memcpy(span.data(), transfer->bytes.data(), span.size); });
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
int collective(Collective kind, const char* name, uintptr_t from, uintptr_t to, Signature given,
               Comm* comm, uintptr_t stream) {
  return call(name, comm, given, stream, [&](Kernel& kernel, const Signature& call) -> int {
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
    kernel.op->spans.insert(kernel.op->spans.end(), {in, out});

    auto part_for = [=](int peer) {
      if (kind == REDUCE_SCATTER) return Span{in.block, in.offset + peer * row, row};
      return kind == REDUCE && peer != call.root ? Span{} : in;
    };
    std::vector<TransferPtr> received(size);
    for (int peer = 0; peer < size; peer++)
      if (peer != rank) {
        add(kernel, true, peer, COLLECTIVES, call, part_for(peer));
        received[peer] = add(kernel, false, peer, COLLECTIVES, call, {});
      }
    if (writes) kernel.finish.push_back([=] {
      Span own = part_for(rank);
      std::vector<std::string> parts;
      for (auto& transfer : received)
        parts.push_back(transfer ? std::move(transfer->bytes) : std::string(own.data(), own.data() + own.size));
      if (kind == BROADCAST) memcpy(out.data(), parts[call.root].data(), row);
      else if (kind != ALL_GATHER) reduce_into(out, parts, call);
      else for (int peer = 0; peer < size; peer++) memcpy(out.data() + peer * row, parts[peer].data(), row);
    });
    return 0;
  });
}

// Both ways of ending a communicator free device memory, which waits for all the device's work.
int end(const char* name, Comm* comm, bool abort) {
  Lock lock = enter();
  if (int status = check(name, comm)) return status;
  counter(name)++;
  OnDevice there(comm);
  if (abort) *comm->aborted = comm->ended = true, close_links(comm);
  progress();
  drain(lock);
  *comm->aborted = comm->ended = true;
  close_links(comm);
  counter("communicators")--;
  return 0;
}

void finish_kernels(Lock& lock, Comm* comm) {
  if (OpPtr last = comm->last) want(last), block(lock, [&] { return last->done || failed(); });
}

std::string digest(const std::string& text) { return std::to_string(std::hash<std::string>()(text)); }

int create(Comm** made, int rank, int size, int device, const std::string& id) {
  Comm* comm = new Comm{rank, size, device};  // never freed, so that later use is caught
  comm->id = digest(id);
  if (int status = open_links(comm)) return status;
  Lock lock = enter();
  counter("communicators")++;
  return *made = comm, 0;
}

int query(const char* name, Comm* comm, int Comm::*field, int* value) {
  Lock lock = enter();
  if (int status = check(name, comm)) return status;
  return *value = comm->*field, 0;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) { return *version = setting("STANDIN_NCCL_VERSION", 22809), 0; }
const char* ncclGetLastError(Comm*) { return last_error; }

const char* ncclGetErrorString(int status) {
  const char* texts[] = {"no error", "unhandled cuda error", "unhandled system error",
                         "internal error", "invalid argument", "invalid usage",
                         "remote process exited or there was a network error"};
  return status >= 0 && status <= REMOTE_ERROR ? texts[status] : "unknown result code";
}

int ncclGetUniqueId(UniqueId* id) { return getrandom(id, sizeof *id, 0) == sizeof *id ? 0 : 2; }

int ncclCommInitRankConfig(Comm** made, int size, UniqueId id, int rank, void*) {
  if (rank < 0 || rank >= size) return INVALID_ARGUMENT;
  {
    Lock lock = enter();
    counter("ncclCommInitRank")++;
    if (int status = injected("ncclCommInitRank")) return status;
    touch(current_device());
  }
  return create(made, rank, size, current_device(), std::string(id.bytes, sizeof id));
}

int ncclCommInitRank(Comm** made, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

int ncclCommSplit(Comm* comm, int color, int key, Comm** made, void*) {
  Lock lock = enter();
  if (int status = check(__func__, comm)) return status;
  counter(__func__)++;
  std::string id = comm->id + "/" + std::to_string(++comm->splits);
  lock.unlock();
  std::vector<Choice> all;
  *made = nullptr;
  if (int status = gather_choices(*comm, digest(id), {color, key}, &all)) return status;
  if (color == -1) return 0;
  int rank = 0, size = 0;
  for (int other = 0; other < comm->size; other++)
    if (all[other].color == color)
      size++, rank += std::pair(all[other].key, other) < std::pair(key, comm->rank);
  return create(made, rank, size, comm->device, id + "/" + std::to_string(color));
}

int ncclCommFinalize(Comm* comm) {
  Lock lock = enter();
  if (int status = check(__func__, comm)) return status;
  if (std::exchange(comm->finalized, true)) return INVALID_ARGUMENT;
  counter(__func__)++;
  return finish_kernels(lock, comm), 0;
}

int ncclCommRevoke(Comm* comm, int flags) {
  Lock lock = enter();
  if (int status = check(__func__, comm)) return status;
  if (flags || std::exchange(comm->finalized, true)) return INVALID_ARGUMENT;
  counter(__func__)++;
  *comm->aborted = comm->revoked = true;
  progress();
  finish_kernels(lock, comm);
  comm->aborted = std::make_shared<bool>();
  return 0;
}

int ncclCommInitAll() { return refuse(INVALID_USAGE, "ncclCommInitAll is not simulated"); }
int ncclCommDestroy(Comm* comm) { return end(__func__, comm, false); }
int ncclCommAbort(Comm* comm) { return end(__func__, comm, true); }
int ncclCommCount(Comm* comm, int* to) { return query(__func__, comm, &Comm::size, to); }
int ncclCommCuDevice(Comm* comm, int* to) { return query(__func__, comm, &Comm::device, to); }
int ncclCommUserRank(Comm* comm, int* to) { return query(__func__, comm, &Comm::rank, to); }
int ncclCommGetAsyncError(Comm* comm, int* to) { return query(__func__, comm, &Comm::error, to); }

int ncclGroupStart() { return depth++, 0; }

int ncclGroupEnd() {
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
