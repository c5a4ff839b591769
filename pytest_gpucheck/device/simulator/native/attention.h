// Which of CUDA's attention kernels can take a call, after torch's sdp_utils.cpp.
#pragma once
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "devices.h"
#include "kernels.h"

namespace simulator {

struct Attention {
  const Tensor &query, &key, &value;
  const std::optional<Tensor>& mask;
  bool is_causal;

  // Where versions of torch differ, as they do over grouped queries, the answer is yes.
  bool fits(at::SDPBackend backend) const {
    auto& allowed = at::globalContext();
    if (!has_a_plain_layout()) return false;
    SymInt width = query.sym_size(3), value_width = value.sym_size(3);
    ScalarType type = query.scalar_type();
    bool is_ampere = compute_capability >= 80, is_half = type == kHalf || (type == kBFloat16 && is_ampere);
    if (backend == at::SDPBackend::flash_attention)
      return allowed.userEnabledFlashSDP() && is_ampere && is_half && !mask && width == value_width && width <= 256 &&
             (!is_causal || query.sym_size(2) == key.sym_size(2));
    if (backend == at::SDPBackend::cudnn_attention)
      return allowed.userEnabledCuDNNSDP() && is_ampere && is_half && width % 8 == 0 && value_width % 8 == 0 && width <= 128 &&
             value_width <= 128;
    int alignment = is_half ? 8 : is_ampere ? 4 : 1;
    return allowed.userEnabledMemEfficientSDP() && (is_half || type == kFloat) && width % alignment == 0 &&
           value_width % alignment == 0;
  }

  // Torch adds a missing batch dimension, and returns early from an empty call.
  bool is_refused() const {
    using enum at::SDPBackend;
    if (at::globalContext().userEnabledMathSDP() || query.is_nested() || query.dim() == 3) return false;
    if (query.sym_numel() == 0 || key.sym_numel() == 0 || value.sym_numel() == 0) return false;
    return !fits(flash_attention) && !fits(efficient_attention) && !fits(cudnn_attention);
  }

 private:
  bool has_a_plain_layout() const {
    auto has_packed_rows = [](const Tensor& tensor) { return !tensor.dim() || tensor.sym_size(-1) == 1 || tensor.sym_stride(-1) == 1; };
    for (const Tensor* tensor : {&query, &key, &value}) {
      if (!tensor->is_cuda() || tensor->is_nested() || tensor->dim() != 4 || tensor->sym_size(2) == 0) return false;
      if (tensor->sym_size(0) != query.sym_size(0) || !has_packed_rows(*tensor)) return false;
    }
    return !mask || has_packed_rows(*mask);
  }
};

// Attention asks this stub, not the dispatcher, which kernel to use. Where the CPU would take its fused one, the
// answer is the memory-efficient kernel, which attention.py provides.
inline void choose_attention_kernels() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(
      [](const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask, double dropout,
         bool is_causal, std::optional<double> scale, bool) {
        TORCH_CHECK(!(Attention{query, key, value, mask, is_causal}.is_refused()), "No available kernel. Aborting execution.");
        auto& allowed = at::globalContext();
        bool is_fused = allowed.userEnabledMemEfficientSDP() && allowed.userEnabledMathSDP() && query.scalar_type() != kDouble &&
                        at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale, false) ==
                            int64_t(at::SDPBackend::flash_attention);
        return int64_t(is_fused ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
      });
}

}  // namespace simulator
