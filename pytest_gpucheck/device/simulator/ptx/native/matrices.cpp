#include "matrices.h"

#include "formats.h"

namespace ptx {
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kWidth)));

// `spread` gives each group of four lanes one of its own values, and `repeat` gives all groups the same four.
#if defined(__AVX512F__)
template <int kLane>
Vector spread(Vector values) { return _mm512_maskz_permute_ps(0xffff, values, kLane * 0x55); }
Vector repeat(const float* four) { return _mm512_maskz_broadcast_f32x4(0xffff, _mm_load_ps(four)); }
Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(__AVX2__)
template <int kLane>
Vector spread(Vector values) { return _mm256_permute_ps(values, kLane * 0x55); }
Vector repeat(const float* four) { return _mm256_broadcast_ps((const __m128*)four); }
Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
#else
template <int kLane>
Vector spread(Vector values) { return Vector{values[kLane], values[kLane], values[kLane], values[kLane]}; }
Vector repeat(const float* four) { return *(const Vector*)four; }
Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }  // The product is exact.
#endif

// One element of a register, for each lane.
struct alignas(64) Plane {
  float lanes[32];
};

int packed_in(Factor factor) {
  return factor == Factor::TF32 || factor == Factor::F64 ? 1 : factor <= Factor::BF16 ? 2 : factor <= Factor::E5M2 ? 4 : 8;
}

[[gnu::always_inline]] inline void unpack(Factor factor, const u32* from, Plane* planes) {
  if (factor == Factor::F16) return widen_halves(planes[0].lanes, from, 0), widen_halves(planes[1].lanes, from, 16);
  const int packed = packed_in(factor);
  for (int i = 0; i < packed; i++) {
    float* to = planes[i].lanes;
    const int shift = i * 32 / packed;
    switch (factor) {
      case Factor::BF16: EACH_LANE(lane) to[lane] = float_of(from[lane] >> shift << 16); break;
      case Factor::TF32: EACH_LANE(lane) to[lane] = float_of(from[lane] & 0xffffe000); break;
      case Factor::E4M3: EACH_LANE(lane) to[lane] = E4M3::widen(from[lane] >> shift & 0xff); break;
      case Factor::E5M2: EACH_LANE(lane) to[lane] = E5M2::widen(from[lane] >> shift & 0xff); break;
      case Factor::S8: EACH_LANE(lane) to[lane] = i32(from[lane] << (24 - shift)) >> 24; break;
      case Factor::U8: EACH_LANE(lane) to[lane] = i32(from[lane] >> shift & 0xff); break;
      case Factor::S4: EACH_LANE(lane) to[lane] = i32(from[lane] << (28 - shift)) >> 28; break;
      default: EACH_LANE(lane) to[lane] = i32(from[lane] >> shift & 0xf);
    }
  }
}

// An mma has one or two tiles of rows, and one register of the second factor for each stretch of the inner axis.
struct Shape {
  int tiles, stretches;
  Factor first, second;

  explicit Shape(const Instruction& in)
      : tiles(in.outputs / 2), stretches((in.count - 2 * in.outputs) / (tiles + 1)), first(Factor(in.number & 0xff)),
        second(Factor(in.number >> 8)) {}
  int a(int stretch, int tile) const { return 2 * tiles + stretch * tiles + tile; }
  int b(int stretch) const { return a(stretches, 0) + stretch; }
  int c(int i) const { return b(stretches) + i; }
};

template <int kTiles, int kLane>
[[gnu::always_inline]] inline void add_products(Vector (*sums)[32 / kWidth], const Plane* const* a, const Plane& b) {
  const Vector even = repeat(b.lanes + 4 * kLane), odd = repeat(b.lanes + 16 + 4 * kLane);
#pragma GCC unroll 2
  for (int tile = 0; tile < kTiles; tile++)
#pragma GCC unroll 8
    for (int part = 0; part < 32 / kWidth; part++) {
      const Vector row = spread<kLane>(((const Vector*)a[tile]->lanes)[part]);
      sums[2 * tile][part] = multiply_add(row, even, sums[2 * tile][part]);
      sums[2 * tile + 1][part] = multiply_add(row, odd, sums[2 * tile + 1][part]);
    }
}

// Floats hold the products of small integers, and their sums, exactly.
template <int kTiles>
void multiply(const Step& step, const Shape& shape) {
  const int packed = packed_in(shape.first);
  const bool is_integer = shape.first == Factor::S8 || shape.first == Factor::U8 || shape.first >= Factor::S4;
  Plane a[kTiles][16], b[16];
  for (int stretch = 0; stretch < shape.stretches; stretch++) {
    // A lane needs the columns 2 * (l % 4) and the next, so the lanes that hold those go side by side.
    alignas(64) u32 columns[32];
    const u32* from = step.row(shape.b(stretch));
#pragma GCC unroll 1
    for (int i = 0; i < 8; i++)
      columns[4 * i] = from[i], columns[4 * i + 1] = from[8 + i], columns[4 * i + 2] = from[16 + i], columns[4 * i + 3] = from[24 + i];
    unpack(shape.second, columns, b + stretch * packed);
    for (int tile = 0; tile < kTiles; tile++) unpack(shape.first, step.row(shape.a(stretch, tile)), a[tile] + stretch * packed);
  }
  Vector sums[2 * kTiles][32 / kWidth];
#pragma GCC unroll 4
  for (int i = 0; i < 2 * kTiles; i++)
#pragma GCC unroll 8
    for (int part = 0; part < 32 / kWidth; part++) sums[i][part] = is_integer ? Vector{} : step.row<Vector>(shape.c(i))[part];
  for (int plane = 0; plane < shape.stretches * packed; plane++) {
    const Plane* rows[] = {&a[0][plane], &a[kTiles - 1][plane]};
    add_products<kTiles, 0>(sums, rows, b[plane]);
    add_products<kTiles, 1>(sums, rows, b[plane]);
    add_products<kTiles, 2>(sums, rows, b[plane]);
    add_products<kTiles, 3>(sums, rows, b[plane]);
  }
  Plane results[2 * kTiles];
#pragma GCC unroll 4
  for (int i = 0; i < 2 * kTiles; i++)
#pragma GCC unroll 8
    for (int part = 0; part < 32 / kWidth; part++) (is_integer ? (Vector*)results[i].lanes : step.row<Vector>(i))[part] = sums[i][part];
  if (!is_integer) return;
  const bool saturates = step.in->has(Flag::SATURATES);
  for (int i = 0; i < 2 * kTiles; i++) {
    const i32* addends = step.row<i32>(shape.c(i));
    EACH_LANE(lane) {
      const i64 sum = i64(addends[lane]) + i32(results[i].lanes[lane]);
      ((i32*)results[i].lanes)[lane] = saturates ? std::clamp<i64>(sum, INT32_MIN, INT32_MAX) : sum;
    }
  }
  for (int i = 0; i < 2 * kTiles; i++) memcpy(step.row(i), &results[i], sizeof(Plane));
}

// Calls `visit(result, lane, a, a_lane, b, b_lane)` with the operands of each product of registers.
template <class Visit>
void each_product(const Shape& shape, Visit visit) {
  for (int result = 0; result < 2 * shape.tiles; result++)
    for (int lane = 0; lane < 32; lane++)
      for (int stretch = 0; stretch < shape.stretches; stretch++)
        for (int k = 0; k < 4; k++)
          visit(result, lane, shape.a(stretch, result / 2), lane / 4 * 4 + k, shape.b(stretch), (lane % 4 * 2 + result % 2) * 4 + k);
}

void multiply_doubles(const Step& step, const Shape& shape) {
  double sums[4][32];
  for (int i = 0; i < 2 * shape.tiles; i++) memcpy(sums[i], step.row(shape.c(i)), sizeof sums[i]);
  each_product(shape, [&](int result, int lane, int a, int a_lane, int b, int b_lane) {
    sums[result][lane] = __builtin_fma(step.row<double>(a)[a_lane], step.row<double>(b)[b_lane], sums[result][lane]);
  });
  for (int i = 0; i < 2 * shape.tiles; i++) memcpy(step.row(i), sums[i], sizeof sums[i]);
}

// Kernels often mask only one factor, so a sound zero drops the doubt about the other.
void follow_doubts(const Step& step, const Shape& shape) {
  Warp& warp = *step.warp;
  u32 in_factors = 0;
  for (int i = shape.a(0, 0); i < shape.c(0); i++) in_factors |= warp.doubtful_lanes(step[i]);
  u16 ids[4][32] = {};
  for (int i = 0; i < 2 * shape.tiles; i++)
    for (int lane : Lanes{warp.doubtful_lanes(step[shape.c(i)])}) ids[i][lane] = warp.doubt(step[shape.c(i)], lane).id;
  const int size = shape.first == Factor::F64 ? 8 : std::max(4 / packed_in(shape.first), 1);
  auto meets = [&](Doubt doubt, Doubt other, u64 other_value) {
    for (int byte : Lanes{doubt.bytes})
      if (const int at = byte - byte % size; other.bytes >> at & low_bits(size) || other_value >> 8 * at & low_bits(8 * size)) return true;
    return false;
  };
  if (in_factors) each_product(shape, [&](int result, int lane, int a, int a_lane, int b, int b_lane) {
    const Doubt x = warp.doubt(step[a], a_lane), y = warp.doubt(step[b], b_lane);
    if (meets(x, y, step.value(b, b_lane))) ids[result][lane] = std::max(ids[result][lane], x.id);
    if (meets(y, x, step.value(a, a_lane))) ids[result][lane] = std::max(ids[result][lane], y.id);
  });
  for (int i = 0; i < 2 * shape.tiles; i++) {
    step.drop_doubts(i);
    for (int lane : Lanes{lanes_where([&](int l) { return ids[i][l] != 0; })}) warp.set_doubt(step[i], lane, {ids[i][lane], u8(size == 8 ? 0xff : 0xf)});
  }
}

}  // namespace

void multiply_matrices(const Step& step) {
  const Shape shape(*step.in);
  if (step.warp->has_doubts) follow_doubts(step, shape);
  if (shape.first == Factor::F64) multiply_doubles(step, shape);
  else if (shape.tiles == 2) multiply<2>(step, shape);
  else multiply<1>(step, shape);
}

// Three perfect shuffles.
void transpose_matrix(void* to, const void* from) {
  alignas(64) u16 first[64], second[64];
  auto shuffle = [](u16* result, const u16* source) { EACH_LANE(i) result[2 * i] = source[i], result[2 * i + 1] = source[32 + i]; };
  shuffle(first, (const u16*)from), shuffle(second, first), shuffle((u16*)to, second);
}

}  // namespace ptx
