// Thread i updates, or only reads, element i of a pattern. A `mask` shuffles the numbers up to it.
// If there is a `victim`, the last thread of all writes that thread's element instead.
template <class T>
__device__ void touch(T* x, int count, int stride, int mask, int reads, int victim) {
  const bool intrudes = victim >= 0 && blockIdx.x + 1 == gridDim.x && threadIdx.x + 1 == blockDim.x;
  unsigned place = (intrudes ? victim : blockIdx.x * blockDim.x + threadIdx.x) % count * stride;
  for (int round = 0; mask && round < 3; round++) place = place * 0x2545F491 & mask, place ^= place >> 7;
  const T value = x[place];
  if (!reads || intrudes || value == 77) x[place] = value + 1;
}

#define KERNEL(name, T) \
  extern "C" __global__ void name(T* x, int count, int stride, int mask, int reads, int victim) { touch(x, count, stride, mask, reads, victim); }
KERNEL(int8, char)
KERNEL(int16, short)
KERNEL(int32, int)

extern "C" __global__ void rounds(int* x, int count) {
  for (int round = 0; round < count; round++) {
    x[(threadIdx.x + round) % 64] += 1;
    __syncthreads();
  }
}

// Each thread follows its own list of accesses: the offset, then two bits for the kind and two for the size.
extern "C" __global__ void listed(char* x, const int* lists, int length, int* sums) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  int sum = 0;
#pragma unroll
  for (int i = 0; i < 12; i++) {
    const int order = lists[thread * length + i];
    char* at = x + (order >> 4);
    switch (order & 15) {
      case 0: sum += *at; break;
      case 1: sum += *(short*)at; break;
      case 2: sum += *(int*)at; break;
      case 4: *at = thread; break;
      case 5: *(short*)at = thread; break;
      case 6: *(int*)at = thread; break;
      case 10: atomicAdd((int*)at, 1); break;
    }
    if (i % 5 == 4) __syncthreads();
  }
  sums[thread] = sum;
}
