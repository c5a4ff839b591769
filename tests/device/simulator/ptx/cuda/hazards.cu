// Each kernel has one hazard, on the line that names its cause, unless `fixed` is set. Model-labelled.
// They run as 2 blocks of 64 threads. x and out have 128 elements each, and out comes right after x.
#include <cuda_fp16.h>

#define KERNEL(name) extern "C" __global__ void name(float* x, float* out, int fixed)
#define T threadIdx.x
#define GLOBAL (blockIdx.x * 64 + threadIdx.x)
constexpr unsigned kAll = 0xffffffff;

KERNEL(overrun_into_the_next_storage) {
  x[GLOBAL + !fixed] = 7;  // OUTSIDE_MEMORY
}

KERNEL(overrun_of_a_pointer_chosen_at_run_time) {
  float *from = x, *to = out;
#pragma unroll 1
  for (int round = 0; round < 2; round++) {
    to[GLOBAL + (round && !fixed) * 128] = from[GLOBAL];  // OUTSIDE_MEMORY
    float* swapped = from;
    from = to, to = swapped;
  }
}

KERNEL(overrun_of_a_pointer_from_memory) {
  __shared__ float* volatile table[2];
  if (T < 2) table[T] = T ? out : x;
  __syncthreads();
  table[0][GLOBAL + !fixed] = 1;  // OUTSIDE_MEMORY
}

KERNEL(overrun_of_a_local_array) {
  volatile float window[4];
  for (int i = 0; i < 4; i++) window[i] = i;
  out[GLOBAL] = window[T % (5 - fixed)];  // OUTSIDE_MEMORY
}

KERNEL(null_pointer) {
  float* target = (float*)(size_t(out) * fixed);
  target[GLOBAL] = 1;  // WILD_ADDRESS
}

KERNEL(first_block_clears_the_sum) {
  if (!fixed && GLOBAL == 0) *out = 0;
  __syncthreads();
  atomicAdd(out, x[GLOBAL]);  // RACE
}

KERNEL(last_block_adds_up) {
  if (T) return;
  x[blockIdx.x] = 5;
  if (fixed) __threadfence();
  if (atomicAdd(x + 2, 1) != 3) return;
  *out = x[0] + x[1];  // RACE
  x[2] = 0;
}

KERNEL(flag_read_before_the_barrier) {
  __shared__ int any;
  if (T == 0) any = 0;
  __syncthreads();
  if (x[GLOBAL] > 20) any = 1;
  if (fixed) __syncthreads();
  out[GLOBAL] = *(volatile int*)&any;  // RACE
}

KERNEL(all_threads_write_what_they_read) {
  __shared__ volatile float scale;
  scale = x[fixed ? 0 : T / 63];  // RACE
  out[GLOBAL] = scale;
}

KERNEL(tile_refilled_while_other_warps_read_it) {
  __shared__ volatile float tile[64];
  float sum = 0;
  for (int round = 0; round < 2; round++) {
    tile[T] = x[GLOBAL] + round;  // RACE
    __syncthreads();
    sum += tile[40];
    if (fixed) __syncthreads();
  }
  out[GLOBAL] = sum;
}

KERNEL(neighbouring_bytes) {
  ((char*)out)[fixed ? GLOBAL : GLOBAL / 2] = T;  // RACE
}

KERNEL(part_of_a_warp_synchronized) {
  __shared__ volatile float cells[64];
  cells[T] = x[GLOBAL];
  __syncwarp(T % 32 < 16 ? 0xffff : 0xffff0000);
  out[GLOBAL] = cells[T ^ (fixed ? 8 : 16)];  // RACE
}

KERNEL(histogram_never_cleared) {
  __shared__ int counts[4];
  if (fixed && T < 4) counts[T] = 0;
  __syncthreads();
  atomicAdd(counts + T % 4, 1);  // UNWRITTEN_SHARED
  __syncthreads();
  if (T < 4) out[GLOBAL] = counts[T];
}

KERNEL(unwritten_half_of_a_word) {
  __shared__ volatile unsigned words[64];
  ((volatile unsigned short*)words)[2 * T] = T;
  const unsigned word = words[T];  // UNWRITTEN_SHARED
  out[GLOBAL] = word >> (fixed ? 0 : 16) & 0xffff;
}

KERNEL(unwritten_value_through_a_shuffle) {
  __shared__ volatile float cells[64];
  if (T % 2 == 0) cells[T] = 1;
  const float own = cells[T];  // UNWRITTEN_SHARED
  out[GLOBAL] = __shfl_sync(kAll, own, fixed ? 2 : 3);
}

KERNEL(value_from_a_lane_that_has_exited) {
  if (T % 32 >= 20) return;
  const float next = __shfl_down_sync(kAll, x[GLOBAL], 1);  // ABSENT_LANE
  out[GLOBAL] = T % 32 + fixed < 20 ? next : 0;
}

KERNEL(lane_outside_its_mask) {
  __syncwarp(fixed ? kAll : 0xffff);  // NOT_IN_MASK
}

KERNEL(shuffle_waits_for_lanes_at_a_barrier) {
  float value = x[GLOBAL];
  if (T % 32 < 16) value = __shfl_xor_sync(fixed ? 0xffff : kAll, value, 1);  // BARRIER_NEVER_REACHED
  __syncthreads();
  out[GLOBAL] = value;
}

KERNEL(misaligned_pair) {
  if (T < 32) *(__half2*)((__half*)out + 2 * GLOBAL + !fixed) = __floats2half2_rn(1, x[T]);  // MISALIGNED
}
