// Operators over kernels.cu, which use torch's CUDA interface.
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

using at::Tensor;

void twice(float* x, int n, cudaStream_t stream);
void insist(const float* x);
using Check = int(float*);
Check symbols, memory, queries, configurations, cooperative, managed, texture;
Check blocking_stream, joined_stream, abandoned_stream;

namespace {

void twice_(Tensor x, bool on_current_stream) {
  const c10::cuda::CUDAGuard guard(x.device());
  twice(x.data_ptr<float>(), x.numel(), on_current_stream ? at::cuda::getCurrentCUDAStream().stream() : nullptr);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

// Through scratch memory, on a stream of the pool.
Tensor doubled(const Tensor& x) {
  Tensor out = x.new_empty(x.sizes());
  const auto current = at::cuda::getCurrentCUDAStream(), side = at::cuda::getStreamFromPool();
  at::cuda::CUDAEvent ready, done;
  ready.record(current);
  ready.block(side);
  void* scratch = c10::cuda::CUDACachingAllocator::raw_alloc_with_stream(x.nbytes(), side);
  C10_CUDA_CHECK(cudaMemcpyAsync(scratch, x.data_ptr(), x.nbytes(), cudaMemcpyDeviceToDevice, side));
  twice(static_cast<float*>(scratch), x.numel(), side);
  C10_CUDA_CHECK(cudaMemcpyAsync(out.data_ptr(), scratch, x.nbytes(), cudaMemcpyDeviceToDevice, side));
  c10::cuda::CUDACachingAllocator::raw_delete(scratch);
  c10::cuda::CUDACachingAllocator::recordStream(x.storage().data_ptr(), side);
  done.record(side);
  done.block(current);
  return out;
}

std::vector<int64_t> facts() {
  auto* generator = at::check_generator<at::CUDAGeneratorImpl>(at::cuda::detail::getDefaultCUDAGenerator());
  at::PhiloxCudaState state = generator->philox_cuda_state(5);
  return {at::cuda::getCurrentDeviceProperties()->multiProcessorCount, at::cuda::warp_size(), int64_t(state.seed_.val)};
}

template <Check check>
int64_t run(Tensor x) {
  return check(x.data_ptr<float>());
}

}  // namespace

TORCH_LIBRARY(bridged, m) {
  m.def("twice_(Tensor(a!) x, bool on_current_stream) -> ()");
  m.def("doubled(Tensor x) -> Tensor");
  m.def("host_only(Tensor x) -> Tensor");
  m.def("facts", &facts);
  m.def("blas", [] { at::cuda::getCurrentCUDABlasHandle(); });
  m.def("insist", [](Tensor x) { insist(x.data_ptr<float>()); });
#define RUN(name) m.def(#name "(Tensor(a!) x) -> int", &run<name>)
  RUN(symbols), RUN(memory), RUN(queries), RUN(configurations), RUN(cooperative), RUN(managed), RUN(texture);
  RUN(blocking_stream), RUN(joined_stream), RUN(abandoned_stream);
}

TORCH_LIBRARY_IMPL(bridged, CUDA, m) {
  m.impl("twice_", &twice_);
  m.impl("doubled", &doubled);
}

// Unlike the CUDA kernel, so that a test can tell which one ran.
TORCH_LIBRARY_IMPL(bridged, CPU, m) {
  m.impl("doubled", [](const Tensor& x) { return x.neg(); });
  m.impl("host_only", [](const Tensor& x) { return x.neg(); });
}
