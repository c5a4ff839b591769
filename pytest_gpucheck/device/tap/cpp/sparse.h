#pragma once
#include <c10/core/TensorImpl.h>

namespace gpucheck {

inline bool is_sparse(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  auto keys = tensor.key_set();
  return (keys.has(Key::Sparse) || keys.has(Key::SparseCsr)) && !tensor.has_storage() && !keys.has(Key::Python) &&
      !keys.has(Key::FuncTorchGradWrapper) && !keys.has(Key::FuncTorchBatched) && !keys.has(Key::Functionalize);
}

// The dense tensors that hold a sparse one's indices and values.
c10::SmallVector<const c10::TensorImpl*, 3> parts_of(const c10::TensorImpl& sparse);

}  // namespace gpucheck
