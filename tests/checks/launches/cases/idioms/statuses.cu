// What becomes of the status.
#include "ops/common.cuh"

void project_macro() { k<<<1, 1>>>(); gpuErrchk(cudaPeekAtLastError()); }
cudaError_t returning_macro() { k<<<1, 1>>>(); CHECK(cudaGetLastError()); return cudaSuccess; }
cudaError_t macro_alias() { k<<<1, 1>>>(); VERIFY(gpuGetLastError()); return cudaSuccess; }
void through_cycle() { k<<<1, 1>>>(); FROM_A_CYCLE(); }
void qualified() { k<<<1, 1>>>(); ::ops::detail::after("k"); }
void method(Context* context) { k<<<1, 1>>>(); context->verify(); }
void linked() { k<<<1, 1>>>(); settle(); }
void pasted() { k<<<1, 1>>>(); gpuErrchk(CONCAT(cudaGet, LastError)()); }
void swallowed() { k<<<1, 1>>>(); SWALLOW(cudaGetLastError()); }  // expect: unchecked-launch
void alias_dropped() { k<<<1, 1>>>(); gpuGetLastError(); }  // expect: unchecked-launch
void dropping_alias() { k<<<1, 1>>>(); DISCARD_TOO(cudaGetLastError()); }  // expect: unchecked-launch
void debug_only() { k<<<1, 1>>>(); DEBUG_CHECK(cudaGetLastError()); }  // expect: unchecked-launch
void ignoring_function() { k<<<1, 1>>>(); ignore_status(cudaGetLastError()); }  // expect: unchecked-launch
void empty_function() { k<<<1, 1>>>(); check_kernel_launch(); }  // expect: unchecked-launch
void optional(bool b) { k<<<1, 1>>>(); check_if(b); }  // expect: unchecked-launch
void helper_clears() { k<<<1, 1>>>(); reset_error(); settle(); }  // expect: unchecked-launch
void cast() { k<<<1, 1>>>(); (void)cudaGetLastError(); settle(); }  // expect: unchecked-launch
void cast_too() { k<<<1, 1>>>(); static_cast<void>(::cudaGetLastError()); }  // expect: unchecked-launch
void cast_of_parentheses() { k<<<1, 1>>>(); (void)(cudaGetLastError()); }  // expect: unchecked-launch
void cast_in_arm(int n) { k<<<1, 1>>>(); if (n) (void)cudaGetLastError(); settle(); }  // expect: unchecked-launch
void bare_in_arm(int n) { k<<<1, 1>>>(); if (n) cudaGetLastError(); settle(); }  // expect: unchecked-launch
void ignore() { k<<<1, 1>>>(); std::ignore = cudaGetLastError(); }  // expect: unchecked-launch
void c10_ignore() { k<<<1, 1>>>(); C10_CUDA_IGNORE_ERROR(cudaGetLastError()); }  // expect: unchecked-launch
void c10_clear() { k<<<1, 1>>>(); C10_CUDA_CLEAR_ERROR(); settle(); }  // expect: unchecked-launch
void peek_does_nothing() { k<<<1, 1>>>(); cudaPeekAtLastError(); settle(); }
void peek_alone() { k<<<1, 1>>>(); cudaPeekAtLastError(); }  // expect: unchecked-launch
void cleared_first() { cudaGetLastError(); k<<<1, 1>>>(); settle(); }
void checked_first() { settle(); k<<<1, 1>>>(); }  // expect: unchecked-launch
void tested() { k<<<1, 1>>>(); if (cudaGetLastError()) abort(); }
void in_if_head() { k<<<1, 1>>>(); if (auto e = cudaGetLastError(); e != cudaSuccess) abort(); }
void declared_in_condition() { k<<<1, 1>>>(); if (auto e = cudaGetLastError()) report(e); }
void assigned_in_test() { cudaError_t e; k<<<1, 1>>>(); if ((e = cudaGetLastError()) != 0) abort(); }
void switched() { k<<<1, 1>>>(); switch (cudaGetLastError()) { case cudaSuccess: break; default: abort(); } }
void streamed() { k<<<1, 1>>>(); std::cerr << cudaGetErrorString(cudaGetLastError()); }
int converted() { k<<<1, 1>>>(); return (int)cudaGetLastError(); }
int in_parentheses() { k<<<1, 1>>>(); return (cudaGetLastError()); }
int chosen() { k<<<1, 1>>>(); return cudaGetLastError() ? 1 : 0; }
void pointer(cudaError_t* out) { k<<<1, 1>>>(); *out = cudaGetLastError(); }
void reference(cudaError_t& out) { k<<<1, 1>>>(); out = cudaGetLastError(); }
void by_value(cudaError_t out) { k<<<1, 1>>>(); out = cudaGetLastError(); }  // expect: unchecked-launch
void member(Plan& plan) { k<<<1, 1>>>(); plan.status = cudaGetLastError(); }
void element(cudaError_t* all) { k<<<1, 1>>>(); all[0] = cudaGetLastError(); }
void global() { k<<<1, 1>>>(); last_status = cudaGetLastError(); }
void braces_read() { k<<<1, 1>>>(); const cudaError_t e{cudaGetLastError()}; gpuErrchk(e); }
void braces_unread() { k<<<1, 1>>>(); const cudaError_t e{cudaGetLastError()}; }  // expect: unchecked-launch
void only_cast() { k<<<1, 1>>>(); auto e = cudaGetLastError(); (void)e; }  // expect: unchecked-launch
void local_swallowed() { k<<<1, 1>>>(); auto e = cudaGetLastError(); DISCARD(e); }  // expect: unchecked-launch
void maybe_unused() { k<<<1, 1>>>(); [[maybe_unused]] auto e = cudaGetLastError(); }  // expect: unchecked-launch
void copied() { k<<<1, 1>>>(); auto e = cudaGetLastError(); auto f = e; gpuErrchk(f); }
void comma() { gpuErrchk((k<<<1, 1>>>(), cudaGetLastError())); }
void statement_value() { auto e = ({ k<<<1, 1>>>(); cudaGetLastError(); }); gpuErrchk(e); }
void constant_is_no_check() { k<<<1, 1>>>(); log(cudaErrorLaunchFailure); }  // expect: unchecked-launch
void unknown_with_a_value() { k<<<1, 1>>>(); CUDA_CHECK(cudaDeviceSynchronize()); }  // expect: unchecked-launch
void unknown_bare() { k<<<1, 1>>>(); CUDA_POST_KERNEL_CHECK; }
void unknown_with_place() { k<<<1, 1>>>(); util::getLastCudaError("k" " failed", __FILE__, __LINE__); }
void unknown_other() { k<<<1, 1>>>(); check_shapes(); }  // expect: unchecked-launch
void unknown_of_a_tensor(Tensor x) { k<<<1, 1>>>(); CHECK_CUDA(x); }  // expect: unchecked-launch
void stable_abi() { k<<<1, 1>>>(); STD_CUDA_KERNEL_LAUNCH_CHECK(); }

cudaError_t overwritten() {
  k<<<1, 1>>>();  // expect: unchecked-launch
  cudaError_t e = cudaGetLastError();
  e = cudaDeviceSynchronize();
  return e;
}

cudaError_t combined() {
  k<<<1, 1>>>();
  cudaError_t e = cudaGetLastError();
  e = e ? e : cudaDeviceSynchronize();
  return e;
}

cudaError_t second_of_a_declaration(int n) {
  cudaError_t first, e;
  k<<<1, 1>>>();  // expect: unchecked-launch
  e = cudaGetLastError();
  return cudaSuccess;
}

cudaError_t stored_in_both_arms(int n) {
  cudaError_t e = cudaSuccess;
  if (n) {
    k<<<1, 1>>>();
    e = cudaGetLastError();
  } else {
    k<<<2, 1>>>();
    e = cudaGetLastError();
  }
  return e;
}

void read_by_the_loop() {
  cudaError_t e = cudaSuccess;
  while (e == cudaSuccess) {
    k<<<1, 1>>>();
    e = cudaGetLastError();
  }
}

cudaError_t stored_by_a_lambda() {
  cudaError_t e;
  auto go = [&] { k<<<1, 1>>>(); e = cudaGetLastError(); };
  go();
  return e;
}

void api_alias_checked(void** a) { gpuErrchk(gpuLaunchKernel(k, 1, 1, a, 0, s)); }
void api_alias_dropped(void** a) { gpuLaunchKernel(k, 1, 1, a, 0, s); }  // expect: unchecked-launch
void api_swallowed(void** a) { SWALLOW(cudaLaunchKernel(k, 1, 1, a, 0, s)); }  // expect: unchecked-launch
void api_stored(void** a) { auto e = cudaLaunchKernel(k, 1, 1, a, 0, s); gpuErrchk(e); }
void api_unread(void** a) { auto e = cudaLaunchKernelExC(&c, k, a); }  // expect: unchecked-launch
auto api_returned(void** a) { return cudaLaunchKernel<void>(k, 1, 1, a, 0, s); }
void api_after_a_launch(void** a) { k<<<1, 1>>>(); gpuErrchk(cudaLaunchKernel(k, 1, 1, a)); }  // expect: unchecked-launch
void driver_checked() { AT_CUDA_DRIVER_CHECK(nvrtc().cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, s, a, 0)); }
void driver_dropped() { nvrtc().cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, s, a, 0); settle(); }  // expect: unchecked-launch
extern "C" CUresult cuLaunchKernel(CUfunction f, unsigned x);
void* address = (void*)&cudaLaunchKernel;
