// What the parts of the bridge share. It is built with no CUDA header, so one build serves every toolkit,
// and it reaches the simulator through torch's own interfaces, where the tap listens too.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Exception.h>

#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <string>

struct CUstream_st;
using cudaStream_t = CUstream_st*;

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmissing-attributes"  // Of aliases, about attributes that g++ has inferred.
#endif

// Protected, or a call of our own could bind to the real library of a CUDA build.
#define EXPORT __attribute__((visibility("protected")))
#define CUDART extern "C" EXPORT int
#define ALSO_NAMED(alias_name, name) extern "C" EXPORT decltype(name) alias_name __attribute__((alias(#name)));
// A thread's own default stream is ordered with the legacy one, so both are the default stream here.
#define PER_THREAD_TOO(name) ALSO_NAMED(name##_ptsz, name) ALSO_NAMED(name##_ptds, name)

#pragma GCC visibility push(hidden)
namespace bridge {

enum Error {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidHandle = 400,
  kNotReady = 600,
  kNotSupported = 801,
};

inline const c10::impl::DeviceGuardImplInterface& backend() { return *c10::impl::getDeviceGuardImpl(c10::kCUDA); }
inline c10::Device gpu(int index = -1) { return index < 0 ? backend().getDevice() : c10::Device(c10::kCUDA, index); }

// Never destroyed, since an extension's static objects call us while the process exits.
inline std::mutex& tables_mutex = *new std::mutex;

// Makes it the thread's last error, with a text of its own if one is given, and returns it.
int fail(int error, std::string text = "");
[[noreturn]] void raise_error(int error);
const char* text_of(int error);

// CUDA's functions return errors, where the simulator throws them.
template <class Action>
int attempt(Action&& action) {
  try {
    action();
    return kSuccess;
  } catch (c10::AcceleratorError& error) {
    std::string text = error.what_without_backtrace();
    return fail(error.get_error_code(), text.substr(text.starts_with("CUDA error: ") ? 12 : 0));
  } catch (const c10::Error& error) {
    return fail(kInvalidValue, error.what_without_backtrace());
  }
}

// Calls the function of that name in calls.py or transfers.py. What is not simulated throws, where that is safe.
int call_python(const char* name, std::initializer_list<int64_t> arguments);

template <class... Arguments>
int ask(const char* name, Arguments... arguments) {
  return call_python(name, {(int64_t)arguments...});
}

c10::Stream stream_of(cudaStream_t handle);
cudaStream_t handle_of(c10::Stream stream);

// While it lives, the stream is current, and so Python's part needs no handle.
class OnStream {
 public:
  explicit OnStream(cudaStream_t handle);
  ~OnStream();

 private:
  c10::Device device_;
  c10::Stream stream_, previous_;
  bool is_blocking_;
};

template <class... Arguments>
int ask_on(cudaStream_t stream, const char* name, Arguments... arguments) {
  OnStream selected(stream);
  return ask(name, arguments...);
}

}  // namespace bridge
#pragma GCC visibility pop
