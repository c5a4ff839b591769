// A sparse tensor is a few dense ones, so it moves between the device and the host part by part.
#pragma once
#define AT_PER_OPERATOR_HEADERS  // Or the first of these includes every operator.
#include <ATen/SparseTensorImpl.h>
#undef AT_PER_OPERATOR_HEADERS
#include <ATen/SparseCsrTensorImpl.h>

#include "kernels.h"

namespace simulator {

inline at::SparseTensorImpl& coordinates(const Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline at::SparseCsrTensorImpl& compressed(const Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

// Gives `target` the shape of `source`, and its parts as `move` returns them.
inline void assign_parts(const Tensor& target, const Tensor& source, function_ref<Tensor(const Tensor&)> move) {
  InsideKernel inside;
  auto parts = parts_of(source);
  for (Tensor& part : parts) part = move(part);
  if (source.layout() != kSparse) return compressed(target).set_member_tensors(parts[0], parts[1], parts[2], source.sizes());
  auto &to = coordinates(target), &from = coordinates(source);
  to.raw_resize_(from.sparse_dim(), from.dense_dim(), source.sizes());
  to.set_indices_and_values_unsafe(parts[0], parts[1]);
  to.set_coalesced(from.coalesced());
}

// `device` is the CPU or the current GPU.
inline Tensor sparse_on(Device device, const Tensor& source, function_ref<Tensor(const Tensor&)> move) {
  InsideKernel inside;
  DispatchKeySet keys(computeDispatchKey(source.scalar_type(), source.layout(), device));
  Tensor made = source.layout() == kSparse
                    ? at::detail::make_tensor<at::SparseTensorImpl>(keys, source.dtype())
                    : at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, device, source.layout(), source.dtype());
  assign_parts(made, source, move);
  return made;
}

}  // namespace simulator
