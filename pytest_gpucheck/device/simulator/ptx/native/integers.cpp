// Operations on integers, bits and predicates. The lowering extends 8 and 16 bits to 32 where it matters.
#include <algorithm>

#include "operations.h"

namespace ptx {
namespace {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

// A double holds any quotient of 32-bit numbers closely enough, and has a vector division.
template <class T>
inline T quotient(T a, T b) {
  if constexpr (sizeof(T) == 4) {
    const bool negates = std::is_signed_v<T> && b == T(-1);
    const T plain = T(double(a) / double(b == 0 || negates ? 1 : b));
    return b == 0 ? T(-1) : negates ? T(0u - a) : plain;
  } else {
    return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(0ull - a) : a / b;
  }
}

template <class T>
inline T reversed(T bits) {
  T result = 0;
  for (u32 i = 0; i < kBits<T>; i++) result = result << 1 | (bits >> i & 1);
  return result;
}

template <class T>
inline T field_of(T whole, u8 position, u8 length) {
  const u64 field = whole >> std::min<u32>(position, kBits<T> - 1);
  const u64 kept = !std::is_signed_v<T> && position >= kBits<T> ? 0 : low_bits(length);
  return std::is_signed_v<T> && field & kept & ~(kept >> 1) ? field | ~kept : field & kept;
}

template <class T>
inline T with_field(T field, T whole, u8 position, u8 length) {
  if (position >= kBits<T>) return whole;
  const T mask = low_bits(length) << position;
  return (whole & ~mask) | (field << position & mask);
}

[[gnu::always_inline]] inline u32 permuted(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    const u32 byte = (selectors & 4 ? high : low) >> 8 * (selectors & 3) & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

[[gnu::always_inline]] inline u32 by_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 8; i++) result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

template <class T>
void select(void* to, const void* x, const void* y, const void* z, u32) {
  const u32 lanes = *(const u32*)z;
  EACH_LANE(lane) {
    const T a = ((const T*)x)[lane], b = ((const T*)y)[lane];
    ((T*)to)[lane] = lanes & kBit[lane] ? a : b;
  }
}

#define OF_PREDICATES(...)                                                 \
  [](void* to, const void* x, const void* y, const void*, u32) {           \
    [[maybe_unused]] const u32 a = *(const u32*)x, b = *(const u32*)y;     \
    *(u32*)to = __VA_ARGS__;                                               \
  }

#define OF_BITS(N, T)                                                                        \
  {"mov.b" #N, WITHIN(T, a), Flow::kBytewise},                                               \
  {"add.b" #N, WITHIN(T, a + b), Flow::kCarries},                                            \
  {"sub.b" #N, WITHIN(T, a - b), Flow::kCarries},                                            \
  {"mul.b" #N, WITHIN(T, a * b), Flow::kMultiplies},                                         \
  {"mad.b" #N, WITHIN(T, a * b + c), Flow::kMultiplies},                                     \
  {"and.b" #N, WITHIN(T, a & b), Flow::kAnds},                                               \
  {"or.b" #N, WITHIN(T, a | b), Flow::kOrs},                                                 \
  {"xor.b" #N, WITHIN(T, a ^ b), Flow::kBytewise},                                           \
  {"shl.b" #N, LANEWISE(T, T, u32, u32, b < N ? a << (b & (N - 1)) : 0), Flow::kMovesOne},   \
  {"selp.b" #N, select<T>, Flow::kSelects},                                                  \
  {"eq.b" #N, COMPARISON(T, a == b)},                                                        \
  {"ne.b" #N, COMPARISON(T, a != b)},                                                        \
  {"popc.b" #N, BETWEEN(u32, T, std::popcount(a))},                                          \
  {"clz.b" #N, BETWEEN(u32, T, std::countl_zero(a))},                                        \
  {"brev.b" #N, WITHIN(T, reversed(a)), Flow::kMovesOne},                                    \
  {"bfi.b" #N, LANEWISE(T, T, T, u32, with_field(a, b, c, c >> 8)), Flow::kMovesTwo},        \
  {"exch.b" #N, WITHIN(T, b)},                                                               \
  {"cas.b" #N, WITHIN(T, a == b ? c : a)}

#define OF_NUMBERS(T, name, Double)                                                                        \
  {"lt." name, COMPARISON(T, a < b)},                                                                      \
  {"le." name, COMPARISON(T, a <= b)},                                                                     \
  {"min." name, WITHIN(T, a < b ? a : b)},                                                                 \
  {"max." name, WITHIN(T, a > b ? a : b)},                                                                 \
  {"div." name, WITHIN(T, quotient(a, b))},                                                                \
  {"rem." name, WITHIN(T, a - std::make_unsigned_t<T>(quotient(a, b)) * b)},                               \
  {"mulhi." name, WITHIN(T, Double(a) * Double(b) >> kBits<T>)},                                           \
  {"bfe." name, LANEWISE(T, T, u32, u32, field_of(a, b, c)), Flow::kMovesOne},                             \
  {"shr." name,                                                                                            \
   LANEWISE(T, T, u32, u32, std::is_signed_v<T> || b < kBits<T> ? a >> std::min(b, kBits<T> - 1) : 0),     \
   Flow::kMovesOne}

// The position of the nth set bit from `base` on, downwards if n is negative.
inline u32 nth_set(u32 mask, u32 base, i32 n) {
  if (!n) return mask >> (base & 31) & 1 ? base : ~0u;
  for (const i32 step = n < 0 ? -1 : 1; base < 32; base += step)
    if (mask >> base & 1 && !(n -= step)) return base;
  return ~0u;
}

// An mbarrier holds its phase in the top bit, the threads that it expects above bit 32, and those still missing.
inline u64 after_arrival(u64 state, u64 count, u64 dropped) {
  state -= count + (dropped << 32);
  return u32(state) ? state : (state ^ 1ull << 63) | (state >> 32 & 0x7fffffff);
}

const Operation kOperations[] = {
    OF_BITS(32, u32),
    OF_BITS(64, u64),
    OF_NUMBERS(u32, "u32", u64),
    OF_NUMBERS(i32, "s32", i64),
    OF_NUMBERS(u64, "u64", __uint128_t),
    OF_NUMBERS(i64, "s64", __int128),
    {"mov.pred", OF_PREDICATES(a), Flow::kBytewise},
    {"and.pred", OF_PREDICATES(a & b), Flow::kAnds},
    {"or.pred", OF_PREDICATES(a | b), Flow::kOrs},
    {"xor.pred", OF_PREDICATES(a ^ b), Flow::kBytewise},
    {"madwide.u32", LANEWISE(u64, u32, u32, u64, u64(a) * b + c)},
    {"madwide.s32", LANEWISE(u64, i32, i32, u64, i64(a) * b + c)},
    {"prmt", WITHIN(u32, permuted(a, b, c)), Flow::kMovesTwo},
    {"fns", WITHIN(u32, nth_set(a, b, c))},
    {"lop3", WITHIN(u32, by_table(a, b, c, number)), Flow::kBytewise},
    {"shf.l", WITHIN(u32, (u64(b) << 32 | a) << std::min(c, 32u) >> 32), Flow::kMovesTwo},
    {"shf.r", WITHIN(u32, (u64(b) << 32 | a) >> std::min(c, 32u)), Flow::kMovesTwo},
    {"cas.b16", WITHIN(u32, u16(a) == u16(b) ? c : a)},
    {"arrive", WITHIN(u64, after_arrival(a, b, c))},
    {"inc.b32", WITHIN(u32, a >= b ? 0 : a + 1)},
    {"dec.b32", WITHIN(u32, a == 0 || a > b ? b : a - 1)},

    {"extend.u8", WITHIN(u32, a & 0xff), Flow::kMovesOne},
    {"extend.u16", WITHIN(u32, a & 0xffff), Flow::kMovesOne},
    {"extend.s8", WITHIN(u32, i32(a << 24) >> 24), Flow::kMovesOne},
    {"extend.s16", WITHIN(u32, i32(a << 16) >> 16), Flow::kMovesOne},
    {"extend.u32", BETWEEN(u64, u32, a), Flow::kMovesOne},
    {"extend.s32", BETWEEN(i64, i32, a), Flow::kMovesOne},
    {"high.b32", WITHIN(u32, a >> 16), Flow::kMovesOne},
    {"low.b64", BETWEEN(u32, u64, a), Flow::kMovesOne},
    {"high.b64", BETWEEN(u32, u64, a >> 32), Flow::kMovesOne},
    {"pack.b8", WITHIN(u32, (a & 0xff) | (b & 0xff) << 8), Flow::kMovesTwo},
    {"pack.b16", WITHIN(u32, (a & 0xffff) | b << 16), Flow::kMovesTwo},
    {"pack.b32", BETWEEN(u64, u32, u64(b) << 32 | a), Flow::kMovesTwo},

    // Of the registers that say which pointer a value comes from.
    {"origin.add", WITHIN(u32, a && b ? kAnywhere : a | b)},
    {"origin.sub", WITHIN(u32, b ? kAnywhere : a)},
};

}  // namespace

std::span<const Operation> integer_operations() { return kOperations; }

}  // namespace ptx
