#define AT_PER_OPERATOR_HEADERS  // Or these headers declare every operator, which takes long to compile.
#include "sparse.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

namespace gpucheck {

c10::SmallVector<const c10::TensorImpl*, 3> parts_of(const c10::TensorImpl& sparse) {
  if (auto* coo = dynamic_cast<const at::SparseTensorImpl*>(&sparse))
    return {coo->indices().unsafeGetTensorImpl(), coo->values().unsafeGetTensorImpl()};
  if (auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(&sparse))
    return {csr->compressed_indices().unsafeGetTensorImpl(), csr->plain_indices().unsafeGetTensorImpl(),
            csr->values().unsafeGetTensorImpl()};
  return {};
}

}  // namespace gpucheck
