// Correct kernels, each for a part of PTX. test_features.py has their expected results.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

#include <cassert>
#include <cstdio>
#include <cuda/barrier>

#define KERNEL extern "C" __global__ void
namespace cg = cooperative_groups;
namespace wmma = nvcuda::wmma;
constexpr unsigned kAll = 0xffffffff;

KERNEL library(const float* x, float* out, double* precise) {
  const int t = threadIdx.x;
  const float v = x[t];
  const float results[] = {expf(v), logf(fabsf(v)), sinf(v), tanhf(v), erff(v), powf(fabsf(v), 1.5f), atanf(v), __expf(v), rsqrtf(fabsf(v))};
  const double doubles[] = {exp(double(v)), log(fabs(double(v))), sin(v * 1e9), erf(double(v)), cbrt(double(v))};
  for (int i = 0; i < 9; i++) out[i * blockDim.x + t] = results[i];
  for (int i = 0; i < 5; i++) precise[i * blockDim.x + t] = doubles[i];
}

KERNEL roundings(const float* x, float* out) {
  const float a = x[0], b = x[1];
  out[0] = __fadd_rd(a, b), out[1] = __fadd_ru(a, b), out[2] = __fadd_rz(-a, -b), out[3] = __int2float_ru(16777217 + int(b));
  asm("mul.ftz.f32 %0, %1, %2;" : "=f"(out[4]) : "f"(x[2]), "f"(a));
  out[5] = x[2] * a;
  out[6] = __hfma(__float2half(x[3]), __float2half(x[4]), __float2half(x[5]));
}

KERNEL exchanges(int* out) {
  const int t = threadIdx.x, lane = t % 32;
  int* own = out + t * 10;
  own[0] = __shfl_up_sync(kAll, t, 3, 8), own[1] = __shfl_down_sync(kAll, t, 3, 16), own[2] = __shfl_sync(kAll, t, 5, 4);
  own[3] = __ballot_sync(kAll, lane % 3 == 0), own[4] = __match_any_sync(kAll, lane / 4);
  own[5] = __reduce_max_sync(lane < 16 ? 0xffff : 0xffff0000, -t);
  own[6] = __syncthreads_count(t % 5 == 0) + 100 * __syncthreads_or(t == 40) + 1000 * __syncthreads_and(t < 63);
  if (lane % 2) asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; // odd" : "=r"(own[7]) : "r"(t));
  else asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; // even" : "=r"(own[7]) : "r"(-t));
  own[8] = cg::reduce(cg::tiled_partition<8>(cg::this_thread_block()), float(t), cg::plus<float>());
  own[9] = __dp4a(0x01ff0203, t * 0x01010101, 7);
}

KERNEL atomics(int* whole, float* single, double* precise, __half2* halves) {
  const int t = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(whole, t), atomicMin(whole + 1, 5 - t), atomicXor(whole + 2, t * 3), atomicInc((unsigned*)whole + 3, 9);
  for (int seen = whole[4], old = seen + 1; old != seen;) old = seen, seen = atomicCAS(whole + 4, old, old + 2);
  atomicAdd(single + t % 2, 0.5f), atomicAdd(precise, 0.25), atomicAdd(halves, __floats2half2_rn(1, -2));
}

template <class In, class Sum, int M, int N, class First, class Second>
__device__ void fragments(const In* a, const In* b, Sum* c) {
  constexpr int K = std::is_same_v<In, float> ? 8 : 16;
  using Factor = std::conditional_t<K == 8, wmma::precision::tf32, In>;
  wmma::fragment<wmma::matrix_a, M, N, K, Factor, First> left;
  wmma::fragment<wmma::matrix_b, M, N, K, Factor, Second> right;
  wmma::fragment<wmma::accumulator, M, N, K, Sum> sum;
  wmma::load_matrix_sync(left, a, 32), wmma::load_matrix_sync(right, b, 32);
  wmma::load_matrix_sync(sum, c, 32, wmma::mem_row_major);
  wmma::mma_sync(sum, left, right, sum);
  wmma::store_matrix_sync(c, sum, 32, wmma::mem_row_major);
}
using Rows = wmma::row_major;
using Columns = wmma::col_major;
KERNEL wmma_half(const __half* a, const __half* b, float* c) { fragments<__half, float, 16, 16, Rows, Rows>(a, b, c); }
KERNEL wmma_half_sums(const __half* a, const __half* b, __half* c) { fragments<__half, __half, 32, 8, Columns, Columns>(a, b, c); }
KERNEL wmma_bytes(const signed char* a, const signed char* b, int* c) { fragments<signed char, int, 8, 32, Rows, Columns>(a, b, c); }
KERNEL wmma_tf32(const float* a, const float* b, float* c) { fragments<float, float, 16, 16, Rows, Columns>(a, b, c); }

KERNEL transposed(const unsigned* x, unsigned* out) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out[threadIdx.x]) : "r"(x[threadIdx.x]));
}

KERNEL staged(const float* x, float* out, int waits) {
  __shared__ __align__(16) float tile[256];
  const int t = threadIdx.x;
  __pipeline_memcpy_async(tile + 4 * t, x + 4 * t, 16, t == 0 ? 8 : 0);
  __pipeline_commit();
  if (waits) __pipeline_wait_prior(0);
  __syncthreads();
  for (int i = t; i < 256; i += 64) out[i] = tile[255 - i];
}

KERNEL staged_by_a_barrier(const float* x, float* out) {
  __shared__ __align__(16) float tile[64];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (threadIdx.x == 0) init(&barrier, 64);
  __syncthreads();
  for (int start = 0; start < 256; start += 64) {
    cuda::memcpy_async(tile + threadIdx.x, x + start + threadIdx.x, cuda::aligned_size_t<4>(4), barrier);
    barrier.arrive_and_wait();
    out[start + threadIdx.x] = tile[63 - threadIdx.x];
    barrier.arrive_and_wait();
  }
}

KERNEL bit_ranges(int* out) {
  asm("szext.wrap.s32 %0, 0x1a5, 40;" : "=r"(out[0]));
  asm("bmsk.clamp.b32 %0, 28, 9;" : "=r"(out[1]));
  asm("lop3.b32 %0, 12, 10, 6, 0x96;" : "=r"(out[2]));
  asm("cvt.pack.sat.s8.s32.b32 %0, 300, -2, 0x1234;" : "=r"(out[3]));
  out[4] = __mul24(0x1ffffff, out[2] + 3), out[5] = __brev(out[2] + 1), out[6] = __sad(out[0], 9, 1);
}

__device__ __noinline__ int twice(int x) { return 2 * x; }
__device__ __noinline__ int negated(int x) { return -x; }
__device__ __noinline__ int collatz(int x) { return x == 1 ? 0 : 1 + 2 * collatz(x % 2 ? 3 * x + 1 : x / 2) % 1000; }
__device__ int (*operations[])(int) = {twice, negated};
__constant__ int offsets[4] = {10, 20, 30, 40};
__device__ int calls;
struct Shape {
  __device__ virtual int sides() const { return 0; }
};
struct Square : Shape {
  __device__ int sides() const override { return 4; }
};
__device__ __noinline__ int sides_of(const Shape& shape) { return shape.sides(); }

KERNEL indirect(int* out) {
  const int t = threadIdx.x;
  out[t] = operations[t % 2](t) + offsets[t % 4] + 1000 * (t % 3 ? sides_of(Square()) : sides_of(Shape()));
  atomicAdd(&calls, 1);
}
KERNEL recursive(int* x) { *x = collatz(*x); }

KERNEL prints(const float* x) { printf("%s %2d: %.2f %llx%%\n", "thread", threadIdx.x, x[threadIdx.x], 1ull << 40); }
KERNEL asserts(const float* x) { assert(x[threadIdx.x] < 2); }

// Every block waits for all the others, twice.
KERNEL whole_grid(int* values) {
  const cg::grid_group grid = cg::this_grid();
  const int t = grid.thread_rank(), size = grid.size();
  values[t] = t;
  grid.sync();
  const int mirrored = values[size - 1 - t];
  grid.sync();
  values[t] = mirrored;
}

// Each block waits for the next one.
KERNEL chain(volatile int* ready, int* sums) {
  const int b = blockIdx.x;
  if (b + 1 < gridDim.x)
    while (!ready[b + 1]) {}
  __threadfence();
  sums[b] = b + (b + 1 < gridDim.x ? sums[b + 1] : 0);
  __threadfence();
  ready[b] = 1;
}

KERNEL locked(int* lock, int* total) {
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *(volatile int*)total = *(volatile int*)total + threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL producer_and_consumer(int* out) {
  __shared__ int handed[32];
  if (threadIdx.x < 32) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[threadIdx.x] = handed[threadIdx.x];
  } else {
    handed[threadIdx.x - 32] = threadIdx.x;
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  }
}

KERNEL every_other(short* out) { out[2 * (blockIdx.x * blockDim.x + threadIdx.x)] = 1; }

KERNEL endless(volatile int* flag) {
  while (!*flag) {}
}

KERNEL unknown(int* out, int reaches) {
  if (reaches) asm volatile("vabsdiff4.u32.u32.u32 %0, %1, %1, %1;" : "=r"(*out) : "r"(reaches));
}

KERNEL large_tiles(int* out) {
  const auto tile = cg::tiled_partition<64>(cg::this_thread_block());
  out[blockIdx.x * blockDim.x + threadIdx.x] = cg::reduce(tile, int(threadIdx.x), cg::plus<int>());
}

KERNEL coalesced(int* out) {
  if (threadIdx.x % 3) return;
  const auto group = cg::coalesced_threads();
  out[group.thread_rank()] = group.shfl(threadIdx.x, group.size() - 1 - group.thread_rank());
}

// Adds to a byte by swapping its word.
KERNEL byte_counts(unsigned char* counts, int size) {
  unsigned char* byte = counts + threadIdx.x % size;
  unsigned *word = (unsigned*)(byte - (size_t(byte) & 3)), shift = 8 * (size_t(byte) & 3), old = *word, assumed;
  do {
    assumed = old;
    old = atomicCAS(word, assumed, (old & ~(0xffu << shift)) | ((old >> shift) + 1 & 0xff) << shift);
  } while (old != assumed);
}
