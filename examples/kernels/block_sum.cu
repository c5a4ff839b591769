// Two operators that add up each row of 64 floats. One of them lacks a barrier.
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

constexpr int kWidth = 64;

__global__ void racy_sum(const float* rows, float* sums) {
  __shared__ float partial[kWidth];
  const int t = threadIdx.x;
  partial[t] = rows[blockIdx.x * kWidth + t];
  for (int step = kWidth / 2; step > 0; step /= 2) {
    if (t < step) partial[t] += partial[t + step];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

__global__ void fixed_sum(const float* rows, float* sums) {
  __shared__ float partial[kWidth];
  const int t = threadIdx.x;
  partial[t] = rows[blockIdx.x * kWidth + t];
  __syncthreads();  // The first step reads what the other warp has written.
  for (int step = kWidth / 2; step > 0; step /= 2) {
    if (t < step) partial[t] += partial[t + step];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

template <void kernel(const float*, float*)>
at::Tensor row_sums(const at::Tensor& rows) {
  TORCH_CHECK(rows.dim() == 2 && rows.size(1) == kWidth && rows.is_contiguous());
  const c10::cuda::CUDAGuard guard(rows.device());
  at::Tensor sums = rows.new_empty({rows.size(0)});
  kernel<<<rows.size(0), kWidth, 0, c10::cuda::getCurrentCUDAStream()>>>(rows.data_ptr<float>(), sums.data_ptr<float>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sums;
}

TORCH_LIBRARY(block_sum, m) {
  m.def("racy(Tensor rows) -> Tensor");
  m.def("fixed(Tensor rows) -> Tensor");
}

TORCH_LIBRARY_IMPL(block_sum, CUDA, m) {
  m.impl("racy", &row_sums<racy_sum>);
  m.impl("fixed", &row_sums<fixed_sum>);
}
