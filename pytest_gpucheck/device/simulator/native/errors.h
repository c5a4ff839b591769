// CUDA's errors as torch words them, and the list of things that are not simulated.
#pragma once
#include <c10/util/Exception.h>

#include <atomic>
#include <mutex>
#include <set>

namespace simulator {
using namespace c10;

// State that tensors use is never destroyed: they can outlive this library's static objects.
template <class T>
T& forever() {
  static auto* instance = new T;
  return *instance;
}

// Guards streams, events, captures and memory. Trace listeners may take the GIL: never call one under it.
inline std::mutex& state_mutex = forever<std::mutex>();

enum CudaError {
  kInvalidDevice = 101,
  kIllegalState = 401,
  kIllegalAddress = 700,
  kAssert = 710,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureMerge = 902,
  kCaptureUnjoined = 904,
  kCaptureIsolation = 905,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
};

[[noreturn]] inline void fail(CudaError code, const std::string& text) {
  throw AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + text);
}

// After a device-side assert, every later call of the process fails.
inline std::atomic<const std::string*> sticky_error = nullptr;

struct Gaps {
  std::string prefix;
  std::set<std::string> asked_for;
  std::mutex mutex;  // Its own, since a gap can come up under state_mutex.
};

// The test counts as not checked.
inline void note_gap(const std::string& feature) {
  auto& gaps = forever<Gaps>();
  std::lock_guard lock(gaps.mutex);
  gaps.asked_for.insert(feature);
}

inline bool is_bad_fork = false;  // The process is a fork of one that had started CUDA.

inline void check_context() {
  if (auto* text = sticky_error.load()) fail(kAssert, *text);
  if (is_bad_fork) note_gap("a fork of a process that has started CUDA, and neither does a GPU. Use the spawn start method");
}

[[noreturn]] inline void not_simulated(const std::string& feature) {
  note_gap(feature);
  C10_THROW_ERROR(NotImplementedError, forever<Gaps>().prefix + feature);
}

}  // namespace simulator
