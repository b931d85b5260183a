// Streams, events and memory, and the checks on them. Races are found from the order that the
// program asked for, not from the order in which work happened to run, so a bug fails every time.
#include "device.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <list>
#include <utility>

namespace sim {

struct Stream {
  int device;
  bool blocking;  // synchronises with the default stream
  OpPtr last;
  bool destroyed = false;  // its work still runs
};

namespace {

struct Event {
  int device;
  OpPtr op;
  bool polled = false, timed = true;
};

// A pool hands out a block that its stream's earlier work may still be using.
struct Allocation {
  std::shared_ptr<Block> block;
  Stream* stream = nullptr;
  uint64_t after = 0;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  pid_t pid = getpid();
  std::map<uintptr_t, Allocation> memory;
  std::map<uintptr_t, Stream*> streams;
  std::map<int, Stream> defaults;
  std::map<uintptr_t, Event> events;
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
State& state = *new State;  // never destroyed: the network's thread outlives main

void join(Clock& clock, const Clock& other) {
  for (auto [stream, id] : other) clock[stream] = std::max(clock[stream], id);
}

bool covers(const Clock& clock, Stream* stream, uint64_t id) {
  auto found = clock.find(stream);
  return found != clock.end() && found->second >= id;
}

void see(const OpPtr& op) {
  join(state.host, op->clock);
  state.unseen.remove_if([](auto& other) { return covers(state.host, other->stream, other->id); });
}

bool is_live(const Op& op) { return !(op.aborted && *op.aborted); }

bool conflict(const Span& a, const Span& b) {
  return a.block == b.block && (a.write || b.write) && a.offset < b.offset + b.size &&
         b.offset < a.offset + a.size;
}

Allocation* find(uintptr_t address) {
  auto next = state.memory.upper_bound(address);
  if (next == state.memory.begin()) return nullptr;
  Allocation& found = (--next)->second;
  return address - found.block->address < found.block->size ? &found : nullptr;
}

bool is_simulated(uintptr_t address) { return address >> 60 || find(address); }

Stream* default_stream(int device) {
  return &state.defaults.insert({device, {device, true}}).first->second;
}

// Works out what must come before `op` if it is the stream's next.
void place(Stream* stream, Op& op) {
  Stream* legacy = default_stream(stream->device);
  op.after.push_back(stream->last);
  if (stream->blocking) op.after.push_back(legacy->last);
  if (stream == legacy)
    for (auto [handle, other] : state.streams)
      if (other->blocking && other->device == stream->device) op.after.push_back(other->last);
  op.after.erase(std::remove(op.after.begin(), op.after.end(), nullptr), op.after.end());
  op.clock = state.host;
  for (auto& earlier : op.after) join(op.clock, earlier->clock);
}

OpPtr marker(Stream* stream) {
  auto op = std::make_shared<Op>();
  enqueue(stream, op);
  return op;
}

int wait(Lock& lock, OpPtr op, bool blocking) {
  // A background thread that saw work complete at once would hide the main thread's mistakes.
  if (op && !blocking && gettid() != state.pid &&
      std::chrono::steady_clock::now() < op->made + std::chrono::milliseconds(state.lag_ms))
    return covers(state.host, op->stream, op->id) ? OK : NOT_READY;
  if (int status = injected("query")) state.status = status;
  if (op && !op->done) {
    want(op);
    progress();
    if (blocking) block(lock, [&] { return op->done || state.status; });
  }
  if (state.status) return state.status;
  if (op && !op->done) return NOT_READY;
  if (op) see(op);
  return OK;
}

int submit(uintptr_t handle, const char* name, std::vector<Span> spans, std::function<void()> run) {
  Stream* stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  auto op = std::make_shared<Op>();
  op->name = name;
  op->spans = std::move(spans);
  op->step = [run] { return run(), true; };
  counter(name)++;
  return enqueue(stream, op);
}

}  // namespace

bool (*network)() = nullptr;

Lock enter() {
  if (getpid() != state.pid) {
    fprintf(stderr, "stand-in: CUDA or NCCL was called in a forked child\n");
    _exit(70);
  }
  return Lock(state.mutex);
}

int failed() { return state.status; }
long& counter(const std::string& name) { return state.counters[name]; }
bool option(const char* name) { return getenv(name) && !strcmp(getenv(name), "1"); }
int setting(const char* name, int unset) { return getenv(name) ? atoi(getenv(name)) : unset; }

int fault(const std::string& what) {
  fprintf(stderr, "stand-in: %s\n", what.c_str());
  state.faults += what + "\n";
  state.changed.notify_all();
  return state.status = ILLEGAL_ADDRESS;
}

int injected(const std::string& call) {
  auto found = state.injections.find(call);
  if (found == state.injections.end() || found->second.second-- > 0) return 0;
  int status = found->second.first;
  state.injections.erase(found);
  return status;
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

bool resolve(const std::string& who, uintptr_t address, size_t size, bool write, Span* span) {
  if (!size) return true;
  Allocation* found = find(address);
  if (!found) return !fault(who + " was given memory that is freed, or not the device's");
  *span = {found->block, address - found->block->address, size, write};
  if (span->offset + size > found->block->size) return !fault(who + " runs past its allocation");
  if (found->block->device >= 0 && found->block->device != current_device())
    return !fault(who + " was given another device's memory");
  return true;
}

int enqueue(Stream* stream, const OpPtr& op) {
  place(stream, *op);
  op->stream = stream;
  op->clock[stream] = op->id = ++state.serial;
  stream->last = op;
  if (op->spans.empty()) return state.status;

  for (auto& span : op->spans) {
    Allocation* from = span.block ? find(span.block->address) : nullptr;
    if (from && from->after && !covers(op->clock, from->stream, from->after))
      return fault("race: " + op->name + " doesn't wait for the stream that allocated its memory");
  }
  for (auto& other : state.unseen)
    if (other->stream != stream && is_live(*other) && !covers(op->clock, other->stream, other->id))
      for (auto& mine : op->spans)
        for (auto& theirs : other->spans)
          if (conflict(mine, theirs))
            return fault("race: " + op->name + " doesn't wait for " + other->name +
                         " on another stream");
  state.unseen.push_back(op);
  return state.status;
}

void want(const OpPtr& first) {
  for (std::vector<OpPtr> todo{first}; !todo.empty();) {
    OpPtr op = todo.back();
    todo.pop_back();
    if (op->wanted) continue;
    op->wanted = true;
    state.wanted[op->id] = op;
    todo.insert(todo.end(), op->after.begin(), op->after.end());
  }
}

void progress() {
  for (bool moved = true; moved;) {
    moved = false;
    for (auto next = state.wanted.begin(); next != state.wanted.end();) {
      Op& op = *next->second;
      bool ready = std::all_of(op.after.begin(), op.after.end(), [](auto& o) { return o->done; });
      if (!ready || (op.step && is_live(op) && !op.step())) {
        ++next;
        continue;
      }
      moved = op.done = true;
      op.ended = std::chrono::steady_clock::now();
      op.step = nullptr;
      op.after.clear();
      next = state.wanted.erase(next);
    }
    if (network) moved |= network();
  }
  state.changed.notify_all();
}

void block(Lock& lock, const std::function<bool()>& until) {
  progress();
  state.changed.wait(lock, until);
}

void drain(Lock& lock) {
  std::vector<OpPtr> tails{find_stream(0)->last};
  for (auto [handle, stream] : state.streams)
    if (stream->device == current_device()) tails.push_back(stream->last);
  for (auto& op : tails)
    if (op) want(op);
  for (auto& op : tails) wait(lock, op, true);
}

}  // namespace sim

using namespace sim;

extern "C" {

int standin_device_synchronize() {
  Lock lock = enter();
  counter("synchronize")++;
  return drain(lock), state.status;
}

uintptr_t standin_malloc(size_t size, int pinned) {
  Lock lock = enter();
  touch(current_device());
  auto block = std::make_shared<Block>(Block{0, size, pinned ? -1 : current_device()});
  block->data.reset(new (std::nothrow) char[size]);
  if (!block->data) return 0;
  memset(block->data.get(), 0xA5, size);
  block->address = uintptr_t(block->data.get());
  if (!pinned && !option("STANDIN_HOST_VISIBLE")) {
    block->address = state.next_address;
    state.next_address += (size / 512 + 2) * 512;
  }
  if (!pinned) counter("bytes") += size;
  state.memory[block->address] = {block};
  return block->address;
}

int standin_allocate(uintptr_t* address, size_t size, int pinned) {
  return (*address = standin_malloc(size, pinned)) ? OK : OUT_OF_MEMORY;
}

// cudaFree, which waits for the device.
int standin_free(uintptr_t address) {
  Lock lock = enter();
  Allocation* found = find(address);
  if (!found) return INVALID_VALUE;
  if (found->block->device >= 0) counter("bytes") -= found->block->size;
  drain(lock);
  state.memory.erase(address);
  return state.status;
}

uintptr_t standin_pool_malloc(size_t size, uintptr_t handle) {
  uintptr_t address = standin_malloc(size, false);
  Lock lock = enter();
  Stream* stream = find_stream(handle);
  if (address && stream) {
    state.memory[address].stream = stream;
    for (auto& op : state.unseen)
      if (op->stream == stream) state.memory[address].after = op->id;
  }
  return address;
}

// A pool gives the block to its stream's next allocation at once.
void standin_pool_free(uintptr_t address) {
  if (getpid() != state.pid) return;
  Lock lock = enter();
  Allocation freed = state.memory.at(address);
  Op reuse;
  if (freed.stream) place(freed.stream, reuse);
  for (auto& op : state.unseen) {
    bool ordered = covers(reuse.clock, op->stream, op->id);
    auto uses = [&](const Span& span) { return span.block == freed.block; };
    if (is_live(*op) && !ordered && std::any_of(op->spans.begin(), op->spans.end(), uses))
      fault("a buffer was freed while " + op->name + " may still use it");
  }
  counter("bytes") -= freed.block->size;
  state.memory.erase(address);
}

// -1 for pinned memory, -2 for pageable.
int standin_memory_device(uintptr_t address) {
  Lock lock = enter();
  Allocation* found = find(address);
  return found ? found->block->device : -2;
}

int standin_memcpy(uintptr_t dst, uintptr_t src, size_t size, uintptr_t handle) {
  Lock lock = enter();
  Span to, from;
  if (is_simulated(dst) && !resolve("memcpy", dst, size, true, &to)) return state.status;
  if (is_simulated(src) && !resolve("memcpy", src, size, false, &from)) return state.status;
  if (conflict(to, from)) return fault("memcpy was given overlapping memory");
  if (to.block && from.block)
    return submit(handle, "memcpy", {to, from}, [=] { memcpy(to.data(), from.data(), size); });
  Stream* stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  if (!to.block) {  // a copy to pageable memory returns when it is complete
    const char* source = from.block ? from.data() : (char*)src;
    counter("synchronize")++;
    int status = submit(handle, "memcpy", {from}, [=] {
      if (!state.status) memcpy((char*)dst, source, size);
    });
    return status ? status : wait(lock, stream->last, true);
  }
  // Pageable memory is read before the call returns; much of it waits for the stream to take it.
  if (size > 65536) {
    counter("synchronize")++;
    OpPtr earlier = marker(stream);
    want(earlier);
    block(lock, [&] { return earlier->done || state.status; });
  }
  auto staged = std::make_shared<std::string>((char*)src, size);
  return submit(handle, "memcpy", {to}, [=] { memcpy(to.data(), staged->data(), size); });
}

int standin_memset(uintptr_t dst, int value, size_t size, uintptr_t handle) {
  Lock lock = enter();
  Span to;
  if (!resolve("memset", dst, size, true, &to)) return state.status;
  return submit(handle, "memset", {to}, [=] { memset(to.data(), value, size); });
}

// The two kernels that tests can ask for. Element i is at `base + offsets[i]`.
int standin_copy_kernel(uintptr_t dst, const long* dst_offsets, uintptr_t src,
                        const long* src_offsets, size_t count, size_t itemsize, uintptr_t handle) {
  Lock lock = enter();
  std::vector<long> writes(dst_offsets, dst_offsets + count), reads(src_offsets, src_offsets + count);
  auto extent = [&](uintptr_t base, std::vector<long>& offsets, bool write, Span* span) {
    long low = *std::min_element(offsets.begin(), offsets.end());
    long high = *std::max_element(offsets.begin(), offsets.end());
    for (long& offset : offsets) offset -= low;
    return resolve("kernel", base + low, high - low + itemsize, write, span);
  };
  Span to, from;
  if (!extent(dst, writes, true, &to) || !extent(src, reads, false, &from)) return state.status;
  return submit(handle, "kernel", {to, from}, [=] {
    std::string source(from.data(), from.size);
    for (size_t i = 0; i < count; i++) memcpy(to.data() + writes[i], &source[reads[i]], itemsize);
  });
}

int standin_reduce_kernel(uintptr_t dst, uintptr_t src, size_t size, int type, int reduction,
                          uintptr_t handle) {
  Lock lock = enter();
  Span to, from;
  if (!resolve("kernel", dst, size, true, &to) || !resolve("kernel", src, size, false, &from))
    return state.status;
  return submit(handle, "kernel", {to, from},
                [=] { combine(to.data(), from.data(), size / size_of(type), type, reduction); });
}

uintptr_t standin_stream_create(unsigned flags) {
  Lock lock = enter();
  touch(current_device());
  counter("streams")++;
  state.streams[++state.serial] = new Stream{current_device(), !(flags & 1)};
  return state.serial;
}

int standin_stream_destroy(uintptr_t handle) {
  if (getpid() != state.pid) return OK;
  Lock lock = enter();
  if (!state.streams.count(handle) || state.streams[handle]->destroyed) return INVALID_HANDLE;
  counter("streams")--;
  return state.streams[handle]->destroyed = true, OK;
}

int standin_stream_wait(uintptr_t handle, int blocking) {
  Lock lock = enter();
  counter(blocking ? "synchronize" : "queries")++;
  auto own = state.streams.find(handle);  // this works from any device
  Stream* stream = own == state.streams.end() ? find_stream(handle) : own->second;
  return stream ? wait(lock, marker(stream), blocking) : INVALID_HANDLE;
}

int standin_stream_wait_event(uintptr_t handle, uintptr_t event) {
  Lock lock = enter();
  Stream* stream = find_stream(handle);
  if (!stream || !state.events.count(event)) return INVALID_HANDLE;
  auto op = std::make_shared<Op>();
  op->after.push_back(state.events[event].op);
  return enqueue(stream, op);
}

uintptr_t standin_event_create() { return standin_event_create_with_flags(0); }

uintptr_t standin_event_create_with_flags(unsigned flags) {
  Lock lock = enter();
  touch(current_device());
  counter("events")++;
  state.events[++state.serial] = {current_device(), nullptr, false, !(flags & 2)};
  return state.serial;
}

int standin_event_destroy(uintptr_t event) {
  if (getpid() != state.pid) return OK;
  Lock lock = enter();
  counter("events")--;
  return state.events.erase(event) ? OK : INVALID_HANDLE;
}

int standin_event_record(uintptr_t event, uintptr_t handle) {
  Lock lock = enter();
  Stream* stream = find_stream(handle);
  auto found = state.events.find(event);
  if (!stream || found == state.events.end() || found->second.device != stream->device)
    return INVALID_HANDLE;
  counter("records")++;
  found->second = {stream->device, marker(stream), false, found->second.timed};
  return state.status;
}

int standin_event_wait(uintptr_t event, int blocking) {
  Lock lock = enter();
  counter(blocking ? "synchronize" : "queries")++;
  auto found = state.events.find(event);
  if (found == state.events.end()) return INVALID_HANDLE;
  OpPtr op = found->second.op;
  // No real device is done by the first look, which comes straight after the launch.
  bool first = !blocking && !std::exchange(found->second.polled, true);
  if (first && op && !state.status && !covers(state.host, op->stream, op->id)) return NOT_READY;
  return wait(lock, op, blocking);
}

int standin_event_elapsed(float* milliseconds, uintptr_t start, uintptr_t end) {
  Lock lock = enter();
  for (uintptr_t event : {start, end}) {
    auto found = state.events.find(event);
    if (found == state.events.end() || !found->second.op || !found->second.timed)
      return INVALID_HANDLE;
    if (!found->second.op->done) return NOT_READY;
  }
  auto between = state.events[end].op->ended - state.events[start].op->ended;
  return *milliseconds = std::chrono::duration<float, std::milli>(between).count(), OK;
}

long standin_counter(const char* name) {
  Lock lock = enter();
  return counter(name);
}

const char* standin_take_faults() {
  Lock lock = enter();
  thread_local std::string copy;
  state.status = OK;
  return (copy = std::exchange(state.faults, {})).c_str();
}

int standin_set_lag(int milliseconds) {
  Lock lock = enter();
  return std::exchange(state.lag_ms, milliseconds);
}

void standin_inject(const char* call, int status, int after) {
  Lock lock = enter();
  state.injections[call] = {status, after};
}

}  // extern "C"
