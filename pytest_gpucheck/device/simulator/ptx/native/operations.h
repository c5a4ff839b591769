// Operations that compute one register from up to three others. Each computes all 32 lanes.
#pragma once
#include <span>

#include "lanes.h"

namespace ptx {

using Compute = void (*)(void* to, const void* a, const void* b, const void* c, u32 number);

// Which bytes of the result are in doubt, given those of the operands.
enum class Flow : u8 {
  kMixes,       // All.
  kCarries,     // Each from the lowest doubtful one upwards.
  kMultiplies,  // The same, but a factor that is a sound zero drops the other's doubt.
  kBytewise,
  kAnds,
  kOrs,
  kSelects,
  kMovesOne,  // The operation moves the bits of its first operand, as the others direct.
  kMovesTwo,
};

struct Operation {
  const char* name;
  Compute compute;
  Flow flow = Flow::kMixes;
};

std::span<const Operation> integer_operations();
std::span<const Operation> float_operations();
std::span<const Operation> conversions();

}  // namespace ptx

// A Compute from an expression in a, b, c and number. R, A, B and C are the types of the result and operands.
#define LANEWISE(R, A, B, C, ...)                                                          \
  [](void* to, const void* x, const void* y, const void* z, [[maybe_unused]] u32 number) { \
    EACH_LANE(lane) {                                                                      \
      [[maybe_unused]] const A a = ((const A*)x)[lane];                                    \
      [[maybe_unused]] const B b = ((const B*)y)[lane];                                    \
      [[maybe_unused]] const C c = ((const C*)z)[lane];                                    \
      ((R*)to)[lane] = (__VA_ARGS__);                                                      \
    }                                                                                      \
  }
#define WITHIN(T, ...) LANEWISE(T, T, T, T, __VA_ARGS__)
#define BETWEEN(R, T, ...) LANEWISE(R, T, T, T, __VA_ARGS__)
#define COMPARISON(T, ...)                                        \
  [](void* to, const void* x, const void* y, const void*, u32) {  \
    *(u32*)to = lanes_where([&](int lane) {                       \
      const T a = ((const T*)x)[lane], b = ((const T*)y)[lane];   \
      return __VA_ARGS__;                                         \
    });                                                           \
  }
