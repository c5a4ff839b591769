// Floating-point formats that are narrower than a float. A register holds one in its low bits.
#pragma once
#include <algorithm>

#include "lanes.h"

#ifdef __F16C__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // g++ 12 warns of its own header.
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace ptx {

inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }

template <int kExponent, int kFraction, bool kHasInfinity>
struct Format {
  static constexpr u32 kNan = (1u << (kExponent + kFraction)) - 1;
  static constexpr u32 kLargest = kHasInfinity ? kNan - (1u << kFraction) : kNan - 1;
  static constexpr u32 kLowestExponent = 129 - (1u << (kExponent - 1));  // Of a normal number, in a float.

  [[gnu::always_inline]] static float widen(u32 bits) {
    const u32 sign = bits >> (kExponent + kFraction) << 31, rest = bits & kNan;
    if constexpr (kExponent == 8) return float_of(sign | rest << (23 - kFraction));
    const u32 normal = (rest << (23 - kFraction)) + ((kLowestExponent - 1) << 23);
    const u32 tiny = bits_of(float_of(normal + (1u << 23)) - float_of(kLowestExponent << 23));
    const u32 special = kHasInfinity && rest == kLargest + 1 ? 0x7f800000 : 0x7fffffff;
    return float_of(sign | (rest > kLargest ? special : rest >> kFraction ? normal : tiny));
  }

  [[gnu::always_inline]] static u32 narrow(float value, Rounding rounding, bool stays_finite) {
    const u32 sign = bits_of(value) >> 31, magnitude = bits_of(value) & 0x7fffffff;
    const u32 exponent = std::max(magnitude >> 23, 1u), digits = magnitude - ((exponent - 1) << 23);
    const u32 shift = std::min(23 - kFraction + kLowestExponent - std::min(exponent, kLowestExponent), 31u);
    const u32 outwards = (u32(rounding == Rounding::DOWN) & sign) | (u32(rounding == Rounding::UP) & ~sign);
    const u32 to_even = rounding == Rounding::NEAREST, nearest = to_even | (rounding == Rounding::AWAY);
    const u32 half = ((1u << shift) >> 1) - (to_even & ~(digits >> shift));
    const u32 bias = (half & -nearest) | (((1u << shift) - 1) & -outwards);
    const u32 scale = (std::max(exponent, kLowestExponent) - kLowestExponent) << kFraction;
    const u32 may_overflow = u32(!stays_finite) & (nearest | outwards | (magnitude == 0x7f800000));
    const u32 rounded = std::min(scale + ((digits + bias) >> shift), kLargest + may_overflow);
    return magnitude > 0x7f800000 ? kNan : rounded | sign << (kExponent + kFraction);
  }
};

using Half = Format<5, 10, true>;
using BFloat = Format<8, 7, true>;
using TensorFloat = Format<8, 10, true>;
using E4M3 = Format<4, 3, false>;
using E5M2 = Format<5, 2, true>;

// The half that starts at bit `shift` of each lane.
inline void widen_halves(float* to, const u32* from, int shift) {
#if defined(__AVX512F__)
  for (int at = 0; at < 32; at += 16) {
    const __m512i words = _mm512_maskz_srli_epi32(0xffff, _mm512_loadu_si512(from + at), shift);
    _mm512_storeu_ps(to + at, _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_cvtepi32_epi16(0xffff, words)));
  }
#elif defined(__F16C__)
  alignas(64) u16 halves[32];
  EACH_LANE(lane) halves[lane] = from[lane] >> shift;
  for (int at = 0; at < 32; at += 8) _mm256_storeu_ps(to + at, _mm256_cvtph_ps(*(const __m128i*)(halves + at)));
#else
  EACH_LANE(lane) to[lane] = Half::widen(from[lane] >> shift & 0xffff);
#endif
}

// To the nearest.
inline void narrow_to_halves(u32* to, const float* from) {
#ifdef __F16C__
  for (int at = 0; at < 32; at += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + at), _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_si256((__m256i*)(to + at), _mm256_cvtepu16_epi32(halves));
  }
#else
  EACH_LANE(lane) to[lane] = Half::narrow(from[lane], Rounding::NEAREST, false);
#endif
}

}  // namespace ptx
