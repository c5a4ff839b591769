// What the bindings call in kernels.cpp.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

namespace simulator {

void install_kernels();
void register_kernels(const std::vector<std::string>& names);  // Takes names such as "aten::add.Tensor".
void read_operator_rules(const std::string& text, const std::string& doubt);  // Before any kernel is registered.
// `tensors` are the addresses of the query's, the key's and the value's TensorImpl, and of the mask's if there is one.
bool attention_fits(int backend, const std::vector<uintptr_t>& tensors, bool is_causal);
bool kernels_work();
void drain_autograd_threads();

}  // namespace simulator
