// What the files of libcuda share.
#pragma once
#include <list>

#include "device.h"

namespace sim {

struct Graph;
using Frontier = std::map<int, size_t>;  // for each lane, its last node that comes before

struct Stream {
  int device;
  bool blocking;  // synchronises with the default stream
  OpPtr last;
  bool destroyed = false;  // its work still runs
  uint64_t last_use = 0;   // of any memory
  Graph* capture = nullptr;
  int lane = 0;
  Frontier frontier;
};

struct Event {
  int device;
  bool timed;
  OpPtr op;
  bool polled = false;
  uintptr_t graph = 0;  // set if it was last recorded in a capture
  Frontier frontier;
};

// A pool hands out a block that its stream's earlier work may still be using.
struct Allocation {
  std::shared_ptr<Block> block;
  Stream* stream = nullptr;
  uint64_t after = 0;
};

struct Node {
  Work work;
  int lane;
  Frontier after;
};

// A lane is one of the streams that were captured; lane 0 is the one where the capture began.
struct Graph {
  uintptr_t id;
  int device, mode;
  pid_t thread;
  std::vector<Stream*> lanes;
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> objects;
  uint64_t ended = UINT64_MAX;
  bool invalid = false;
  OpPtr last;  // an executable graph's latest launch
};

struct Gpu {
  std::map<uint64_t, OpPtr> queue;  // launched, and not yet run
  bool locked = false;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, Gpu> gpus;
  std::map<uintptr_t, Allocation> memory;
  std::map<uintptr_t, Stream*> streams;
  std::map<int, Stream> defaults;
  std::map<uintptr_t, Event> events;
  std::map<uintptr_t, Graph> captures, graphs, executables;
  std::map<uint64_t, OpPtr> wanted;
  std::list<OpPtr> unseen;  // no host call has yet shown these to be complete
  Clock host;
  uint64_t serial = 16;
  uintptr_t next_address = uintptr_t(1) << 60;  // never reused, and the host can't read it
  std::map<std::string, long> counters;
  std::map<std::string, std::pair<int, int>> injections;
  std::string faults;
  int status = OK;
  int lag_ms = 20;
};
extern State& state;
extern bool forked;
extern thread_local bool in_destructor;

template <class Map>
auto* lookup(Map& map, typename Map::key_type key) {
  auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

template <class Map>
void join(Map& latest, const Map& other) {
  for (auto [key, id] : other) latest[key] = std::max(latest[key], id);
}

template <class Map>
bool covers(const Map& latest, typename Map::key_type key, uint64_t id) {
  auto found = latest.find(key);
  return found != latest.end() && found->second >= id;
}

inline bool is_live(const Op& op) { return !(op.aborted && *op.aborted); }

Allocation* find(uintptr_t address);
Stream* default_stream(int device);
Stream* any_stream(uintptr_t handle);  // like find_stream, but it may be another device's
void place(Stream* stream, Op& op);
int enqueue(Stream* stream, const OpPtr& op);
OpPtr marker(Stream* stream, std::vector<OpPtr> after = {});
OpPtr make_op(const Work& work);
int admit(Lock& lock, int device, const std::function<bool()>& give_up = nullptr);
void occupy(const OpPtr& op);
int wait(Lock& lock, OpPtr op, bool blocking);

// The rules of capture. Each returns a status, and spoils the captures that an error would.
int spoil(Graph& capture, int status);
int check_use(Stream* stream);
int check_wait(Stream* stream);
int check_wait(const Event& event);
int check_device_wait();
int capture_work(Stream* stream, const Work& work);
int capture_wait(Stream* stream, const Event& event);

}  // namespace sim
