// Floating-point operations and conversions. The approximate ones are at least as exact as PTX promises.
#include <cmath>
#include <limits>

#include "formats.h"
#include "operations.h"

namespace ptx {
namespace {

// PTX puts -0 below +0, and prefers a number to a NaN.
template <class T, class Bits>
[[gnu::always_inline]] inline T extreme(T a, T b, bool highest) {
  const Bits x = std::bit_cast<Bits>(a), y = std::bit_cast<Bits>(b);
  const T other = a == b ? std::bit_cast<T>(highest ? x & y : x | y) : b;
  return ((highest ? a > b : a < b) | (b != b)) ? a : other;
}

[[gnu::always_inline]] inline float power_of_two(float x) {
  const bool vanishes = x < -150.f;
  const float bounded = x > 129.f ? 129.f : x >= -150.f ? x : 0.f;
  const float whole = (bounded + 0x1.8p23f) - 0x1.8p23f, f = bounded - whole;
  // The Taylor series of 2^f, for f within a half of zero.
  float series = 1.5252733804e-5f;
  series = series * f + 1.5403530393e-4f;
  series = series * f + 1.3333558146e-3f;
  series = series * f + 9.6181291076e-3f;
  series = series * f + 5.5504108665e-2f;
  series = series * f + 2.4022650696e-1f;
  series = series * f + 6.9314718056e-1f;
  const i32 first = i32(whole) >> 1, second = i32(whole) - first;  // Each half is a normal float's exponent.
  const float result = (series * f + 1.f) * float_of((first + 127) << 23) * float_of((second + 127) << 23);
  return x != x ? x : vanishes ? 0.f : result;
}

// An inexact result gets an odd last bit, so that rounding it again to fewer bits gives the right one.
[[gnu::always_inline]] inline float made_odd(float rounded, bool is_inexact, bool is_too_far) {
  return is_inexact ? float_of((bits_of(rounded) - is_too_far) | 1) : rounded;
}

// The product of two halves is exact in a float.
[[gnu::always_inline]] inline float odd_sum(float a, float b, float c) {
  const float product = a * b, sum = std::fma(a, b, c), rest = sum - product;
  const float error = (product - (sum - rest)) + (c - rest);
  return made_odd(sum, (error < 0) | (error > 0), (error < 0) != (sum < 0));
}

[[gnu::always_inline]] inline float odd_float(double exact) {
  const float rounded = exact;
  return made_odd(rounded, (rounded < exact) | (rounded > exact), std::abs(rounded) > std::abs(exact));
}

template <class R, class T>
[[gnu::always_inline]] inline R truncated(T value) {
  constexpr R lowest = std::numeric_limits<R>::min(), highest = std::numeric_limits<R>::max();
  constexpr R of_nan = sizeof(R) == 4 && sizeof(T) == 4 ? 0 : R(1ull << (8 * sizeof(R) - 1));
  const R inside = R(((value > T(lowest)) & (value < T(highest))) ? value : T(0));
  return value != value ? of_nan : value <= T(lowest) ? lowest : value >= T(highest) ? highest : inside;
}

// The low byte of `number` is the Rounding, and the next says whether the result stays finite.
template <class F>
[[gnu::always_inline]] inline u32 narrowed(float value, u32 number) {
  return F::narrow(value, Rounding(number & 0xff), number >> 8);
}

#define OF_FLOATS(T, Bits, name)                                                  \
  {"add." name, WITHIN(T, a + b)},                                                \
  {"sub." name, WITHIN(T, a - b)},                                                \
  {"mul." name, WITHIN(T, a * b)},                                                \
  {"div." name, WITHIN(T, a / b)},                                                \
  {"fma." name, WITHIN(T, std::fma(a, b, c))},                                    \
  {"rcp." name, WITHIN(T, 1 / a)},                                                \
  {"sqrt." name, WITHIN(T, std::sqrt(a))},                                        \
  {"rsqrt." name, WITHIN(T, 1 / std::sqrt(a))},                                   \
  {"abs." name, WITHIN(T, std::abs(a))},                                          \
  {"neg." name, WITHIN(T, -a)},                                                   \
  {"copysign." name, WITHIN(T, std::copysign(b, a))},                             \
  {"min." name, WITHIN(T, extreme<T, Bits>(a, b, false))},                        \
  {"max." name, WITHIN(T, extreme<T, Bits>(a, b, true))},                         \
  {"sat." name, WITHIN(T, a > 1 ? 1 : a > 0 ? a : 0)},                            \
  {"rni." name, WITHIN(T, std::nearbyint(a))},                                    \
  {"rzi." name, WITHIN(T, std::trunc(a))},                                        \
  {"rmi." name, WITHIN(T, std::floor(a))},                                        \
  {"rpi." name, WITHIN(T, std::ceil(a))},                                         \
  {"eq." name, COMPARISON(T, a == b)},                                            \
  {"neu." name, COMPARISON(T, a != b)},                                           \
  {"lt." name, COMPARISON(T, a < b)},                                             \
  {"le." name, COMPARISON(T, a <= b)},                                            \
  {"ltu." name, COMPARISON(T, !(a >= b))},                                        \
  {"leu." name, COMPARISON(T, !(a > b))},                                         \
  {"ne." name, COMPARISON(T, (a < b) | (a > b))},                                 \
  {"equ." name, COMPARISON(T, !((a < b) | (a > b)))},                             \
  {"num." name, COMPARISON(T, (a == a) & (b == b))},                              \
  {"nan." name, COMPARISON(T, (a != a) | (b != b))}

#define WITH_INTEGER(I, name)                                \
  {"f32." name, BETWEEN(float, I, a)},                       \
  {"f64." name, BETWEEN(double, I, a)},                      \
  {name ".f32", BETWEEN(I, float, truncated<I>(a))},         \
  {name ".f64", BETWEEN(I, double, truncated<I>(a))}

const Operation kOperations[] = {
    OF_FLOATS(float, u32, "f32"),
    OF_FLOATS(double, u64, "f64"),
    {"ex2.f32", WITHIN(float, power_of_two(a))},
    {"lg2.f32", WITHIN(float, std::log2(a))},
    {"sin.f32", WITHIN(float, std::sin(a))},
    {"cos.f32", WITHIN(float, std::cos(a))},
    {"tanh.f32", WITHIN(float, std::tanh(a))},
    {"relu.f32", WITHIN(float, a <= 0 ? 0 : a)},
    {"oddfma.f32", WITHIN(float, odd_sum(a, b, c))},
    {"ftz.f16", WITHIN(u32, a & 0x7c00 ? a : a & 0x8000)},
    {"ftz.f32", WITHIN(u32, a & 0x7f800000 ? a : a & 0x80000000)},
    {"ftz.f64", WITHIN(u64, a & 0x7ffull << 52 ? a : a & 1ull << 63)},
    {"add.f16", WITHIN(u32, narrowed<Half>(Half::widen(a) + Half::widen(b & 0xffff), 0))},
    {"add.bf16", WITHIN(u32, narrowed<BFloat>(BFloat::widen(a) + BFloat::widen(b & 0xffff), 0))},
};

// Each is named after its result, then its operand.
const Operation kConversions[] = {
    WITH_INTEGER(i32, "s32"),
    WITH_INTEGER(u32, "u32"),
    WITH_INTEGER(i64, "s64"),
    WITH_INTEGER(u64, "u64"),
    {"f64.f32", BETWEEN(double, float, a)},
    {"f32.f64", BETWEEN(float, double, a)},
    {"oddf32.f64", BETWEEN(float, double, odd_float(a))},
    {"f32.f16", [](void* to, const void* a, const void*, const void*, u32) { widen_halves((float*)to, (const u32*)a, 0); }},
    {"f32.bf16", WITHIN(u32, a << 16)},
    {"f32.e4m3", BETWEEN(float, u32, E4M3::widen(a & 0xff))},
    {"f32.e5m2", BETWEEN(float, u32, E5M2::widen(a & 0xff))},
    {"f16.f32", BETWEEN(u32, float, narrowed<Half>(a, number))},
    {"bf16.f32", BETWEEN(u32, float, narrowed<BFloat>(a, number))},
    {"tf32.f32", BETWEEN(u32, float, narrowed<TensorFloat>(a, number) << 13)},
    {"e4m3.f32", BETWEEN(u32, float, narrowed<E4M3>(a, number))},
    {"e5m2.f32", BETWEEN(u32, float, narrowed<E5M2>(a, number))},
    {"rn.f16.f32", [](void* to, const void* a, const void*, const void*, u32) { narrow_to_halves((u32*)to, (const float*)a); }},
    {"rn.bf16.f32", WITHIN(u32, (a & 0x7fffffff) > 0x7f800000 ? 0x7fff : (a + 0x7fff + (a >> 16 & 1)) >> 16)},
};

}  // namespace

std::span<const Operation> float_operations() { return kOperations; }
std::span<const Operation> conversions() { return kConversions; }

}  // namespace ptx
