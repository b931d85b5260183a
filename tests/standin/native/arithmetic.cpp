// Reductions as NCCL's kernels do them: integers wrap, and each step rounds to the element's type.
#include <cstring>
#include <type_traits>

#include "device.h"

namespace sim {
namespace {

struct Bfloat {
  uint16_t bits;
  Bfloat() = default;
  Bfloat(float value) {
    uint32_t word;
    memcpy(&word, &value, 4);
    bits = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t word = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &word, 4);
    return value;
  }
};

// Calls `function(element, wide)` with the element's type and the one its arithmetic is done in.
template <class Function>
void dispatch(int type, Function function) {
  switch (type) {
    case I8: return function(int8_t(), uint64_t());
    case U8: return function(uint8_t(), uint64_t());
    case I16: return function(int16_t(), uint64_t());
    case U16: return function(uint16_t(), uint64_t());
    case I32: return function(int32_t(), uint64_t());
    case U32: return function(uint32_t(), uint64_t());
    case I64: return function(int64_t(), uint64_t());
    case U64: return function(uint64_t(), uint64_t());
    case F16: return function(_Float16(), float());
    case BF16: return function(Bfloat(), float());
    case F32: return function(float(), float());
    case F64: return function(double(), double());
  }
}

}  // namespace

size_t size_of(int type) {
  size_t size = 0;
  dispatch(type, [&](auto element, auto) { size = sizeof element; });
  return size;
}

void combine(char* total, const char* x, size_t count, int type, int reduction) {
  dispatch(type, [&](auto a, auto wide) {
    using Element = decltype(a);
    using Wide = decltype(wide);
    Element b;
    for (size_t at = 0; at < count * sizeof a; at += sizeof a) {
      memcpy(&a, total + at, sizeof a);
      memcpy(&b, x + at, sizeof a);
      if (reduction == MAX) a = a < b ? b : a;
      else if (reduction == MIN) a = b < a ? b : a;
      else a = Element(reduction == PROD ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
      memcpy(total + at, &a, sizeof a);
    }
  });
}

void scale(char* x, size_t count, int type, double factor) {
  dispatch(type, [&](auto a, auto wide) {
    using Element = decltype(a);
    using Wide = decltype(wide);
    for (size_t at = 0; at < count * sizeof a; at += sizeof a) {
      memcpy(&a, x + at, sizeof a);
      a = Element(Wide(a) * Wide(Element(Wide(factor))));
      memcpy(x + at, &a, sizeof a);
    }
  });
}

}  // namespace sim
