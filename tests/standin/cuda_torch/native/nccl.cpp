// What ProcessGroupNCCL calls beyond the stand-in's NCCL. NCCL too makes these of messages.
#include "device.h"

using Handle = uintptr_t;

extern "C" {
int ncclCommCount(Handle comm, int* size);
int ncclCommUserRank(Handle comm, int* rank);
int ncclGroupStart();
int ncclGroupEnd();
int ncclSend(uintptr_t from, size_t count, int type, int peer, Handle comm, Handle stream);
int ncclRecv(uintptr_t to, size_t count, int type, int peer, Handle comm, Handle stream);
}

namespace {

// Calls `post(peer, offset of the peer's row)` for each rank, in one group.
template <class Post>
int for_each_row(Handle comm, size_t count, int type, Post post) {
  int size;
  if (int status = ncclCommCount(comm, &size)) return status;
  ncclGroupStart();
  for (int peer = 0; peer < size; peer++) post(peer, peer * count * sim::size_of(type));
  return ncclGroupEnd();  // which reports a call that failed
}

}  // namespace

extern "C" {

int ncclAlltoAll(uintptr_t from, uintptr_t to, size_t count, int type, Handle comm, Handle stream) {
  return for_each_row(comm, count, type, [&](int peer, size_t offset) {
    ncclSend(from + offset, count, type, peer, comm, stream);
    ncclRecv(to + offset, count, type, peer, comm, stream);
  });
}

int ncclGather(uintptr_t from, uintptr_t to, size_t count, int type, int root, Handle comm,
               Handle stream) {
  int rank;
  if (int status = ncclCommUserRank(comm, &rank)) return status;
  return for_each_row(comm, count, type, [&](int peer, size_t offset) {
    if (peer == root) ncclSend(from, count, type, root, comm, stream);
    if (rank == root) ncclRecv(to + offset, count, type, peer, comm, stream);
  });
}

}  // extern "C"
