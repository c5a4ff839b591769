// The 32 lanes of a warp. Loops over them have a fixed length, so that the compiler turns them into vectors.
#pragma once
#include <array>
#include <bit>
#include <cstring>

#include "interface.h"

#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"  // A few loops cannot become vectors.
#define EACH_LANE(lane) _Pragma("clang loop vectorize(assume_safety)") for (int lane = 0; lane < 32; lane++)
#else
#define EACH_LANE(lane) _Pragma("GCC ivdep") for (int lane = 0; lane < 32; lane++)
#endif

namespace ptx {

constexpr u32 kAllLanes = ~0u;

alignas(64) inline constexpr auto kBit = [] {
  std::array<u32, 32> bits{};
  for (int lane = 0; lane < 32; lane++) bits[lane] = 1u << lane;
  return bits;
}();

// The set bits of a mask, for a range-based loop.
struct Lanes {
  u32 left;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  bool operator!=(Lanes) const { return left; }
  int operator*() const { return std::countr_zero(left); }
  void operator++() { left &= left - 1; }
};

inline int first_of(u32 lanes) { return std::countr_zero(lanes); }

inline u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

template <class Test>
[[gnu::always_inline]] inline u32 lanes_where(Test test) {
  u32 lanes = 0;
  EACH_LANE(lane) lanes |= kBit[lane] & -u32(test(lane));
  return lanes;
}

// Room for any register. A predicate is a mask of lanes in the first word.
union alignas(64) Row {
  u32 narrow[32];
  u64 wide[32];
};

template <class T>
inline void blend(T* to, const T* from, u32 lanes) {
  EACH_LANE(lane) {
    const T old = to[lane], value = from[lane];
    to[lane] = lanes & kBit[lane] ? value : old;
  }
}

inline void blend(void* to, const void* from, Width width, u32 lanes) {
  if (width == Width::NARROW) blend((u32*)to, (const u32*)from, lanes);
  else if (width == Width::WIDE) blend((u64*)to, (const u64*)from, lanes);
  else *(u32*)to = (*(u32*)to & ~lanes) | (*(const u32*)from & lanes);
}

inline u64 value_in(const void* row, Width width, int lane) {
  if (width == Width::PREDICATE) return *(const u32*)row >> lane & 1;
  return width == Width::WIDE ? ((const u64*)row)[lane] : ((const u32*)row)[lane];
}

}  // namespace ptx
