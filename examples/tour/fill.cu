// launches: nothing asks whether the launch has failed.
#include <c10/cuda/CUDAStream.h>

__global__ void fill(float* out) { out[blockIdx.x] = 1; }

void fill_with_ones(float* out, int n) { fill<<<n, 1, 0, c10::cuda::getCurrentCUDAStream()>>>(out); }
