#include <torch/extension.h>
#include "launchers.h"

#define CALL(name, ...) name(__VA_ARGS__, stream())
void one() { checked_by_its_caller(1, s); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void middle() { CALL(checked_two_calls_up, 1); }
void two() { middle(); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void three() { forgotten_by_its_caller(1, s); }
void four() { also_bound(1, s); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void five() { followed_by_another(1, s); checked_by_its_caller(1, s); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void six() { private_namesake(1, s); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void forward(int n, cudaStream_t s) { gpu::forward(n, s); C10_CUDA_KERNEL_LAUNCH_CHECK(); }
void seven() { forward(1, s); TORCH_CHECK(returns_no_status(s) == 0); }
void eight(Layer* layer) { layer->propagate(1); C10_CUDA_KERNEL_LAUNCH_CHECK(); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("two", &two);
  m.def("three", &three);
  m.def("also_bound", &also_bound);
  m.def("forward", &forward);
}
