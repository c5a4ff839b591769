// What the bindings call in kernels.cpp. It names no type of torch's, so that editing a kernel compiles only that.
#pragma once
#include <string>
#include <vector>

namespace simulator {

void install_kernels();
void register_kernels(const std::vector<std::string>& names);  // Takes names such as "aten::add.Tensor".
bool kernels_work();
void drain_autograd_threads();

}  // namespace simulator
