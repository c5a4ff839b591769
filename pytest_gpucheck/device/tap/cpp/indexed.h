// Which bytes of a tensor an operator's indices select.
#pragma once
#include <c10/core/TensorImpl.h>

#include "memory.h"

namespace gpucheck {

using Indices = c10::SmallVector<const c10::TensorImpl*, 4>;  // Null stands for a whole dimension.

inline Kind of_unknown_part(int kind) { return kind >= WRITE ? WRITE_SOME : READ_SOME; }

inline bool is_mask(const c10::TensorImpl& index) { return index.dtype() == c10::kBool || index.dtype() == c10::kByte; }

// Narrows an access to a whole tensor down to what is selected, if the indices can be read, and else makes it one to
// an unknown part. Returns false if nothing is selected. The row must have its kind, tick and argument.
bool narrow(Access& access, Selector selector, int64_t dimension, const Indices& indices);

}  // namespace gpucheck
