// Streams in an extension.
#include <torch/extension.h>
#include "ops/common.cuh"

#define DONE C10_CUDA_KERNEL_LAUNCH_CHECK()
#define THREADS 256
#define BLOCKS(n) divide(n, THREADS)
#define REST 0, stream
#define STREAM_ZERO 0
void next_stream(cudaStream_t& out) { out = pool.take(); }

void two(int n) { k<<<BLOCKS(n), THREADS>>>(); DONE; }  // expect: default-stream-launch
void three(int n) { k<<<dim3(n, 2), n < 4 ? 1 : 2, sizeof(Pair<int, int>)>>>(); DONE; }  // expect: default-stream-launch
void comparisons(int n) { k<<<n < 4 ? 1 : 2, n > 4 ? 1 : 2, 0, s>>>(); DONE; }
void shifts(int n) { k<<<n << 1, n >> 1, 0, s>>>(); DONE; }
void trait() { k<<<Size<A, B>::value, 1, Size<A, B>::bytes>>>(); DONE; }  // expect: default-stream-launch
void null() { k<<<1, 1, 0, NULL>>>(); DONE; }  // expect: default-stream-launch
void legacy() { k<<<1, 1, 0, cudaStreamLegacy>>>(); DONE; }  // expect: default-stream-launch
void per_thread() { k<<<1, 1, 0, (cudaStreamPerThread)>>>(); DONE; }  // expect: default-stream-launch
void cast() { k<<<1, 1, 0, (cudaStream_t)0>>>(); DONE; }  // expect: default-stream-launch
void cast_too() { k<<<1, 1, 0, static_cast<cudaStream_t>(nullptr)>>>(); DONE; }  // expect: default-stream-launch
void built() { k<<<1, 1, 0, cudaStream_t{}>>>(); DONE; }  // expect: default-stream-launch
void asked_for() { k<<<1, 1, 0, at::cuda::getDefaultCUDAStream(0).stream()>>>(); DONE; }  // expect: default-stream-launch
void from_a_macro() { k<<<1, 1, 0, STREAM_ZERO>>>(); DONE; }  // expect: default-stream-launch
void current() { k<<<1, 1, 0, at::cuda::getCurrentCUDAStream(0)>>>(); DONE; }
void either(bool b) { k<<<1, 1, 0, b ? s : 0>>>(); DONE; }
void indexed() { k<<<1, 1, 0, streams[0]>>>(); DONE; }
void rest_in_a_macro() { k<<<1, 1, REST>>>(); DONE; }
template <typename... A> void pack(A... a) { k<<<1, a...>>>(); DONE; }
#define FORWARDS(...) k<<<1, __VA_ARGS__>>>(); DONE
#define ON(stream) k<<<1, 1, 0, stream>>>(); DONE
#define NO_STREAM(n) k<<<n, 1>>>(); DONE  // expect: default-stream-launch
void uses() { NO_STREAM(1); NO_STREAM(2); }

void local() { auto s = at::cuda::getDefaultCUDAStream(); k<<<1, 1, 0, s.stream()>>>(); DONE; }  // expect: default-stream-launch
void local_braces() { cudaStream_t s{}; k<<<1, 1, 0, s>>>(); DONE; }  // expect: default-stream-launch
void local_passed() { const cudaStream_t s = 0; cudaMemsetAsync(p, 0, 4, s); k<<<1, 1, 0, s>>>(); DONE; }  // expect: default-stream-launch
void created() { cudaStream_t s = 0; cudaStreamCreate(&s); k<<<1, 1, 0, s>>>(); DONE; }
void set_by_reference() { cudaStream_t s = 0; next_stream(s); k<<<1, 1, 0, s>>>(); DONE; }
void set_in_a_later_round() { cudaStream_t s = 0; while (go()) { k<<<1, 1, 0, s>>>(); DONE; s = take(); } }
void other_scope(cudaStream_t s) { { cudaStream_t s = 0; use(s); } k<<<1, 1, 0, s>>>(); DONE; }
void shadowed() { cudaStream_t s = 0; each([&](cudaStream_t s) { k<<<1, 1, 0, s>>>(); DONE; }); }
void lambda_default() { auto go = [&](cudaStream_t s = 0) { k<<<1, 1, 0, s>>>(); DONE; }; go(mine); }
void in_dispatch() { cudaStream_t s = 0; AT_DISPATCH_ALL_TYPES(t, "k", [&] { k<<<1, 1, 0, s>>>(); }); DONE; }  // expect: default-stream-launch
struct Holder { cudaStream_t s = 0; void go() { k<<<1, 1, 0, s>>>(); DONE; } };

void hip() { hipLaunchKernelGGL(HIP_KERNEL_NAME(k<A, B>), 1, 1, 0, 0, x); DONE; }  // expect: default-stream-launch
void hip_argument() { hipLaunchKernelGGL((k<A, B>), 1, 1, 0, s, 0); DONE; }
void runtime() { gpuErrchk(cudaLaunchKernel(k, 1, 1, a, 0, nullptr)); }  // expect: default-stream-launch
void runtime_short() { gpuErrchk(cudaLaunchKernel(k, 1, 1, a)); }  // expect: default-stream-launch
void runtime_alias() { gpuErrchk(gpuLaunchKernel(k, 1, 1, a, 0, 0)); }  // expect: default-stream-launch
void runtime_ex() { gpuErrchk(cudaLaunchKernelEx(&config, k, 0, 0, 0, 0)); }
void driver() { use(cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, 0, a, 0)); }  // expect: default-stream-launch
void driver_stream() { use(cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, s, 0, 0)); }

__global__ void parent() { child<<<1, 1>>>(); assert(cudaGetLastError() == cudaSuccess); }
OPS_DEVICE void helper() { child<<<1, 1>>>(); assert(cudaGetLastError() == cudaSuccess); }
