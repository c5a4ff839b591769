#pragma once
#include <mutex>

namespace gpucheck {

// Guards all of the tap's tables. Under it we never take the GIL, free a tensor, or call into CUDA.
inline std::mutex tables_mutex;

struct Lock : std::lock_guard<std::mutex> {
  Lock() : lock_guard(tables_mutex) {}
};

}  // namespace gpucheck
