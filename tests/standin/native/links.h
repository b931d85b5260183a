// The connections between the ranks of stand-in communicators. Nothing is buffered: a send's bytes
// leave only while both its kernel and the matching receive's are running.
#pragma once
#include <atomic>
#include <deque>

#include "device.h"

namespace sim {

enum Result {
  CUDA_ERROR = 1, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR,
  IN_PROGRESS,
};
enum Lane { MESSAGES, COLLECTIVES };
enum Route { SENDING, RECEIVING, RING, TREE, ROUTES };  // each is connected at its first use

struct Signature {
  char call[20];
  int type, reduction, root;
  size_t count;
};

struct Transfer {
  bool send;
  int peer;
  Route route;
  Signature signature;
  Span span;          // a send's source
  std::string bytes;  // what a receive got
  std::weak_ptr<Op> op;
  bool running = false, done = false;
  Lane lane() const { return route >= RING ? COLLECTIVES : MESSAGES; }
};
using TransferPtr = std::shared_ptr<Transfer>;

struct Link {
  struct Queues {
    std::deque<TransferPtr> sends, recvs;
    std::deque<Signature> wants;  // the peer's running receives
    int offers = 0;               // the peer's running sends
  };
  int socket = -1;
  bool closed = false;
  bool connected[ROUTES] = {}, peer_connected[ROUTES] = {};
  Queues lanes[2];
  std::string in, out;
  size_t written = 0;
  std::vector<TransferPtr> leaving;
};

struct Comm {
  int rank, size, device;
  std::vector<Link> links;
  std::shared_ptr<bool> aborted = std::make_shared<bool>();
  OpPtr last;
  int error = 0;
  std::string id;
  int splits = 0, graphs = 0;
  std::atomic<bool> ended{false};
  bool revoked = false, finalized = false, freed = false;
  bool blocking = true;
  bool busy = false, polled = false;  // with a job that a non-blocking call left
};

struct Choice {
  int color, key;
};

// These two block, without the lock, for every rank.
int open_links(Comm* comm);
int gather_choices(const Comm& comm, const std::string& id, Choice own, std::vector<Choice>* all);
void close_links(Comm* comm);
bool announce(Comm* comm, const Transfer& transfer);  // false if its route has been already
bool is_connected(Comm* comm, const Transfer& transfer);
void start(Comm* comm, Transfer& transfer);

}  // namespace sim
