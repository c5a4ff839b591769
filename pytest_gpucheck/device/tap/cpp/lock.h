#pragma once
#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

namespace gpucheck {

// An operator takes it a dozen times, each for a moment, and std::mutex is slow to release.
class BriefMutex {
 public:
  void lock() {
    while (is_taken_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_taken_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_taken_{false};
};

// Guards all of the tap's tables. Under it we never take the GIL, free a tensor, or call into CUDA.
inline BriefMutex tables_mutex;

struct Lock : std::lock_guard<BriefMutex> {
  Lock() : lock_guard(tables_mutex) {}
};

// The place of a key in a table of 2 ** `bits` recent answers.
inline size_t slot_of(uint64_t key, int bits) { return key * 0x9E3779B97F4A7C15 >> (64 - bits); }

}  // namespace gpucheck
