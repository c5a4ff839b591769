#ifndef OPS_COMMON_CUH
#define OPS_COMMON_CUH
#include <cuda_runtime.h>
#include "cycle.cuh"

#define gpuErrchk(ans) { gpuAssert((ans), __FILE__, __LINE__); }
inline void gpuAssert(cudaError_t code, const char* file, int line, bool fatal = true) {
  if (code != cudaSuccess) {
    fprintf(stderr, "%s %s %d\n", cudaGetErrorString(code), file, line);
    if (fatal) exit(code);
  }
}

#define CHECK(call)                         \
  do {                                      \
    cudaError_t e = (call);                 \
    if (e != cudaSuccess) return e;         \
  } while (0)
#define VERIFY CHECK
#define SWALLOW(call) do { cudaError_t unused = (call); (void)unused; } while (0)
#define DISCARD(call) call
#define DISCARD_TOO DISCARD
#define REQUIRE(x) ((x) ? (void)0 : abort())
#define FAIL(text) throw std::runtime_error(text)

#ifdef USE_ROCM
#define gpuGetLastError hipGetLastError
#define gpuLaunchKernel hipLaunchKernel
#else
#define gpuGetLastError cudaGetLastError
#define gpuLaunchKernel cudaLaunchKernel
#endif

#ifdef NDEBUG
#define DEBUG_CHECK(call) call
#else
#define DEBUG_CHECK(call) gpuErrchk(call)
#endif

#define BOOL_SWITCH(COND, NAME, ...)      \
  [&] {                                   \
    if (COND) {                           \
      constexpr bool NAME = true;         \
      return __VA_ARGS__();               \
    } else {                              \
      constexpr bool NAME = false;        \
      return __VA_ARGS__();               \
    }                                     \
  }()
#define CONCAT(a, b) a##b
#define OPS_DEVICE __device__ __forceinline__

inline void ignore_status(cudaError_t) {}
inline void check_kernel_launch() {}
inline void reset_error() { (void)cudaGetLastError(); }
inline void check_if(bool wanted) { if (wanted) gpuErrchk(cudaGetLastError()); }
template <typename F> void checked(F&& work) { work(); gpuErrchk(cudaGetLastError()); }
template <typename F> void timed(F&& work) { work(); }
namespace ops::detail { inline void after(const char* what) { gpuErrchk(cudaPeekAtLastError()); } }
struct Context { void verify() const { gpuErrchk(cudaGetLastError()); } };

// Defined in split/checks.cpp.
void settle();
#endif
