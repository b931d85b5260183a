// Allocations, and the copies and kernels that use them.
#include <algorithm>
#include <cstring>

#include "state.h"

namespace sim {
namespace {

bool is_simulated(uintptr_t address) { return address >> 60 || find(address); }

Allocation* allocate(size_t size, bool pinned) {
  touch(current_device());
  auto block = std::make_shared<Block>(Block{0, size, pinned ? -1 : current_device()});
  block->data.reset(new (std::nothrow) char[size]);
  if (!block->data) return nullptr;
  if (!instant) memset(block->data.get(), 0xA5, size);
  block->address = uintptr_t(block->data.get());
  if (!pinned && !option("STANDIN_HOST_VISIBLE")) {
    block->address = state.next_address;
    state.next_address += (size / 512 + 2) * 512;
  }
  if (!pinned) counter("bytes") += size;
  return &(state.memory[block->address] = {block});
}

// The pool would give the block to its stream's next allocation, which must follow every use.
void check_free(const Allocation& freed) {
  auto is_it = [&](const Span& span) { return span.block == freed.block; };
  auto uses = [&](const std::vector<Span>& spans) {
    return std::any_of(spans.begin(), spans.end(), [&](auto& s) { return is_it(s) && !s.kept; });
  };
  auto too_soon = [](auto& name) {
    fault("a buffer was freed while " + name + " may still use it");
  };
  Op reuse;
  if (freed.stream) place(freed.stream, reuse);
  for (auto& op : state.unseen) {
    if (uses(op->spans) && is_live(*op) && !covers(reuse.clock, op->stream, op->id))
      too_soon(op->name);
    op->spans.erase(std::remove_if(op->spans.begin(), op->spans.end(), is_it), op->spans.end());
  }
  state.unseen.remove_if([](auto& op) { return op->spans.empty(); });
  if (Graph* graph = freed.stream ? freed.stream->capture : nullptr)
    for (size_t i = 0; i < graph->nodes.size(); i++) {
      Node& node = graph->nodes[i];
      if (uses(node.work.spans) && !covers(freed.stream->frontier, node.lane, i))
        too_soon(node.work.name);
    }
}

int submit(Lock& lock, uintptr_t handle, const char* name, std::vector<Span> spans,
           std::function<void()> run) {
  Stream* stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  counter(name)++;
  auto prepare = [run](const OpPtr& op) { op->step = [run] { return run(), true; }; };
  return launch(lock, stream, {name, std::move(spans), prepare});
}

}  // namespace

Allocation* find(uintptr_t address) {
  auto next = state.memory.upper_bound(address);
  if (next == state.memory.begin()) return nullptr;
  Allocation& found = (--next)->second;
  return address - found.block->address < found.block->size ? &found : nullptr;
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

}  // namespace sim

using namespace sim;

extern "C" {

int standin_allocate(uintptr_t* address, size_t size, int pinned) {
  Lock lock = enter();
  await_context(lock, current_device());
  if (int status = check_unsafe()) return status;
  Allocation* made = allocate(size, pinned);
  return made ? (*address = made->block->address, OK) : OUT_OF_MEMORY;
}

uintptr_t standin_malloc(size_t size, int pinned) {
  uintptr_t address = 0;
  return standin_allocate(&address, size, pinned), address;
}

// cudaFree, which waits for the device.
int standin_free(uintptr_t address) {
  Lock lock = enter();
  if (int status = check_unsafe()) return status;
  Allocation* found = find(address);
  if (!found) return INVALID_VALUE;
  if (found->block->device >= 0) counter("bytes") -= found->block->size;
  drain(lock);
  state.memory.erase(address);
  return state.status;
}

uintptr_t standin_pool_malloc(size_t size, uintptr_t handle) {
  Lock lock = enter();
  Allocation* made = allocate(size, false);
  if (!made) return 0;
  made->block->pooled = ++state.serial;
  made->stream = find_stream(handle);
  if (made->stream && !made->stream->capture) made->after = made->stream->last_use;
  return made->block->address;
}

void standin_pool_free(uintptr_t address) {
  if (forked) return;
  Lock lock = enter();
  Allocation& freed = state.memory.at(address);
  if (!instant) check_free(freed);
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
    return submit(lock, handle, "memcpy", {to, from},
                  [=] { memcpy(to.data(), from.data(), size); });
  Stream* stream = find_stream(handle);
  if (!stream) return INVALID_HANDLE;
  if (int status = check_use(stream)) return status;
  if (stream->capture) return spoil(*stream->capture, CAPTURE_UNSUPPORTED);
  if (!to.block) {  // a copy to pageable memory returns when it is complete
    const char* source = from.block ? from.data() : (char*)src;
    counter("synchronize")++;
    int status = submit(lock, handle, "memcpy", {from}, [=] {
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
  return submit(lock, handle, "memcpy", {to}, [=] { memcpy(to.data(), staged->data(), size); });
}

int standin_memset(uintptr_t dst, int value, size_t size, uintptr_t handle) {
  Lock lock = enter();
  Span to;
  if (!resolve("memset", dst, size, true, &to)) return state.status;
  return submit(lock, handle, "memset", {to}, [=] { memset(to.data(), value, size); });
}

// The two kernels that tests can ask for. Element i is at `base + offsets[i]`.
int standin_copy_kernel(uintptr_t dst, const long* dst_offsets, uintptr_t src,
                        const long* src_offsets, size_t count, size_t itemsize, uintptr_t handle) {
  Lock lock = enter();
  std::vector<long> writes(dst_offsets, dst_offsets + count);
  std::vector<long> reads(src_offsets, src_offsets + count);
  auto extent = [&](uintptr_t base, std::vector<long>& offsets, bool write, Span* span) {
    long low = *std::min_element(offsets.begin(), offsets.end());
    long high = *std::max_element(offsets.begin(), offsets.end());
    for (long& offset : offsets) offset -= low;
    return resolve("kernel", base + low, high - low + itemsize, write, span);
  };
  Span to, from;
  if (!extent(dst, writes, true, &to) || !extent(src, reads, false, &from)) return state.status;
  return submit(lock, handle, "kernel", {to, from}, [=] {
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
  return submit(lock, handle, "kernel", {to, from},
                [=] { combine(to.data(), from.data(), size / size_of(type), type, reduction); });
}

}  // extern "C"
