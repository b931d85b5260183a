// The connections between the ranks of stand-in communicators. Nothing is buffered: a send's bytes
// leave only while both its kernel and the matching receive's are running.
#pragma once
#include <deque>

#include "device.h"

namespace sim {

enum Lane { MESSAGES, COLLECTIVES };

struct Signature {
  char call[20];
  int type, reduction, root;
  size_t count;
};

struct Transfer {
  bool send;
  int peer;
  Lane lane;
  Signature signature;
  Span span;          // a send's source
  std::string bytes;  // what a receive got
  std::weak_ptr<Op> op;
  bool running = false, done = false;
};
using TransferPtr = std::shared_ptr<Transfer>;

struct Link {
  struct Queues {
    std::deque<TransferPtr> sends, recvs;
    std::deque<Signature> wants;  // the peer's running receives
    int offers = 0;               // the peer's running sends
    bool connected[2] = {}, peer_connected[2] = {};  // indexed by "sends"
  };
  int socket = -1;
  bool closed = false;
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
  bool ended = false, revoked = false, finalized = false;
  std::string id;
  int splits = 0;
};

struct Choice {
  int color, key;
};

// These two block, without the lock, for every rank.
int open_links(Comm* comm);
int gather_choices(const Comm& comm, const std::string& id, Choice own, std::vector<Choice>* all);
void close_links(Comm* comm);
void announce(Comm* comm, const Transfer& transfer);
bool is_connected(Comm* comm, const Transfer& transfer);
void start(Comm* comm, Transfer& transfer);

}  // namespace sim
