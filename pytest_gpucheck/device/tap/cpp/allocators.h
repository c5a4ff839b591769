// Only PyTorch's native allocator reports to the GPU trace. The blocks of the others are found through their tensors.
#pragma once
#include <c10/core/Storage.h>

namespace gpucheck {

// For a device storage that lies in no known block. It counts as allocated now, on the current stream.
void adopt_if_untraced(const c10::Storage& storage);

}  // namespace gpucheck
