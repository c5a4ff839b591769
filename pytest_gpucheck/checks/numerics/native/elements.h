// Looks at a tensor's elements without running an operator that anyone else can see.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "numerics_enums.h"

namespace numerics {

// Below this, copying from a real GPU is cheaper than a reduction there and a copy of its result.
constexpr size_t kCopiedWhole = 256 << 10;

inline bool cuda_is_simulated = false;

// A tensor subclass, or the stand-in that a transform such as vmap passes around.
inline bool is_wrapper(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  return tensor.key_set().has_any(c10::DispatchKeySet(
      {Key::Python, Key::Functionalize, Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched}));
}

inline bool on_real_gpu(const at::Tensor& tensor) { return tensor.is_cuda() && !cuda_is_simulated; }

inline bool is_inexact(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

// From the first element to the last, gaps included.
inline size_t span(const at::Tensor& tensor) {
  if (!tensor.numel()) return 0;
  size_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
  return (last + 1) * tensor.itemsize();
}

inline bool is_readable(const at::Tensor& tensor) {
  if (!(tensor.is_cpu() || tensor.is_cuda()) || is_wrapper(tensor) || tensor.is_nested() ||
      tensor.layout() != at::kStrided || tensor.is_quantized() || !tensor.has_storage() ||
      tensor._is_zerotensor() || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
    return false;
  return tensor.storage_offset() * tensor.itemsize() + span(tensor) <= tensor.storage().nbytes();
}

// The same memory with another type and shape. Use it under `Unseen`.
inline at::Tensor alias(const at::Tensor& tensor, at::ScalarType type, at::IntArrayRef sizes,
                        at::IntArrayRef strides, int64_t offset) {
  auto result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CUDA),
      c10::scalarTypeToTypeMeta(type));
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

// Keeps our operators from dispatch modes, tracers, autocast, autograd and the profiler.
struct Unseen {
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                        c10::default_excluded_set | c10::autograd_dispatch_keyset};
  at::DisableRecordFunctionGuard callbacks;
};

// A sparse or nested tensor is screened through the plain tensor that holds its values.
inline at::Tensor stored_elements(const at::Tensor& tensor) {
  if (is_wrapper(tensor) || tensor.is_mkldnn() || (tensor.layout() == at::kStrided && !tensor.is_nested())) return tensor;
  Unseen unseen;
  return tensor.is_sparse() ? tensor._values() : tensor.values();
}

inline std::string copy_bytes(const at::Tensor& tensor, size_t offset, size_t size) {
  if (!size) return {};
  if (!on_real_gpu(tensor)) return {static_cast<const char*>(tensor.storage().data()) + offset, size};
  Unseen unseen;
  auto host = alias(tensor, at::kByte, {int64_t(size)}, {1}, offset).cpu();
  return {static_cast<const char*>(host.const_data_ptr()), size};
}

inline std::string copy_span(const at::Tensor& tensor) {
  return copy_bytes(tensor, tensor.storage_offset() * tensor.itemsize(), span(tensor));
}

// A format without infinities gives its largest finite magnitude as `kTop`.
template <typename Bits, Bits kTop, bool kHasInf>
__attribute__((optimize("O3"))) int scan_run(const Bits* data, int64_t count, int64_t stride) {
  constexpr Bits sign = Bits(1) << (8 * sizeof(Bits) - 1), least = kHasInf ? kTop : kTop + 1;
  // Adding carries into the sign bit just for non-finite values; unlike a comparison, it vectorises anywhere.
  Bits carries = 0;
  if (stride == 1) {
    for (int64_t i = 0; i < count; i++) carries |= Bits(data[i] & ~sign) + Bits(sign - least);
    if (!(carries & sign)) return 0;
  }
  int kinds = 0;
  for (int64_t i = 0; i < count; i++) {
    const Bits bits = data[i * stride];
    kinds |= (Bits(bits & ~sign) > kTop) * kNan;
    if (kHasInf) kinds |= (bits == kTop) * kPlusInf | (bits == Bits(kTop | sign)) * kMinusInf;
  }
  return kinds;
}

struct Axis {
  int64_t size, stride;
};

template <typename Bits, Bits kTop, bool kHasInf = true>
int scan(const void* start, c10::ArrayRef<Axis> axes) {
  const auto* data = static_cast<const Bits*>(start);
  if (axes.size() == 1) return scan_run<Bits, kTop, kHasInf>(data, axes[0].size, axes[0].stride);
  int kinds = 0;
  for (int64_t i = 0; i < axes.back().size; i++)
    kinds |= scan<Bits, kTop, kHasInf>(data + i * axes.back().stride, axes.slice(0, axes.size() - 1));
  return kinds;
}

// A format of one byte that has no infinities, and one pattern for NaN.
inline int scan_for(uint8_t nan, const void* start, c10::ArrayRef<Axis> axes) {
  const auto* data = static_cast<const uint8_t*>(start);
  const auto inner = axes.slice(0, axes.size() - 1);
  for (int64_t i = 0; i < axes.back().size; i++, data += axes.back().stride)
    if (inner.empty() ? *data == nan : scan_for(nan, data, inner)) return kNan;
  return 0;
}

// Innermost first, with neighbours merged and broadcast dimensions left out.
inline c10::SmallVector<Axis, 6> axes_of(const at::Tensor& tensor) {
  const int64_t parts = tensor.is_complex() ? 2 : 1;
  c10::SmallVector<Axis, 6> all, merged{{parts, 1}};
  for (int64_t d = 0; d < tensor.dim(); d++)
    if (tensor.size(d) > 1 && tensor.stride(d)) all.push_back({tensor.size(d), tensor.stride(d) * parts});
  std::sort(all.begin(), all.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  for (Axis axis : all) {
    if (merged.back().size == 1) merged.back() = axis;
    else if (merged.back().size * merged.back().stride == axis.stride) merged.back().size *= axis.size;
    else merged.push_back(axis);
  }
  return merged;
}

// The kinds of non-finite values in a readable tensor.
inline int kinds_of(const at::Tensor& tensor) {
  if (!is_inexact(tensor) || !tensor.numel()) return 0;
  const auto type = c10::toRealValueType(tensor.scalar_type());
  std::string copy;
  if (on_real_gpu(tensor)) {
    if (span(tensor) > kCopiedWhole && tensor.is_floating_point() && tensor.itemsize() > 1) {
      Unseen unseen;
      auto plain = alias(tensor, type, tensor.sizes(), tensor.strides(), tensor.storage_offset());
      // Finite values can overflow a sum, so only a finite sum settles it.
      if (std::isfinite(plain.sum(type == at::kDouble ? type : at::kFloat).item().toDouble())) return 0;
    }
    copy = copy_span(tensor);
  }
  const void* data = copy.empty() ? tensor.const_data_ptr() : copy.data();
  const auto axes = axes_of(tensor);
  switch (type) {
    case at::kDouble: return scan<uint64_t, 0x7ff0000000000000>(data, axes);
    case at::kFloat: return scan<uint32_t, 0x7f800000>(data, axes);
    case at::kHalf: return scan<uint16_t, 0x7c00>(data, axes);
    case at::kBFloat16: return scan<uint16_t, 0x7f80>(data, axes);
    case at::kFloat8_e5m2: return scan<uint8_t, 0x7c>(data, axes);
    case at::kFloat8_e4m3fn: return scan<uint8_t, 0x7e, false>(data, axes);
    case at::kFloat8_e4m3fnuz:
    case at::kFloat8_e5m2fnuz: return scan_for(0x80, data, axes);
    case at::kFloat8_e8m0fnu: return scan_for(0xff, data, axes);
    default: return 0;
  }
}

}  // namespace numerics
