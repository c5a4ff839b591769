// The current device and stream of each thread, and the reports that torch's CUDA backend makes.
#pragma once
#include <c10/core/Stream.h>
#include <c10/core/impl/GPUTrace.h>

#include "errors.h"

namespace simulator {

constexpr int kMaxDevices = 8;
inline int device_count = 0;
inline int compute_capability = 80;
inline std::atomic<bool> has_context[kMaxDevices];
inline thread_local DeviceIndex current_device = 0;
inline thread_local StreamId current_streams[kMaxDevices] = {};  // A stream's id is also its handle.

inline Device gpu(int index = -1) {
  if (index < 0) index = current_device;
  if (index >= device_count) fail(kInvalidDevice, "invalid device ordinal");
  return Device(kCUDA, index);
}

inline Stream current_stream(int index = -1) {
  Device device = gpu(index);
  return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
}

struct OnDevice {
  explicit OnDevice(DeviceIndex index) : previous(std::exchange(current_device, index)) {}
  ~OnDevice() { current_device = previous; }
  DeviceIndex previous;
};

// Every default stream has handle 0, so a listener tells them apart by the current device.
template <class... Parameters, class... Handles>
void trace(DeviceIndex device, void (impl::PyInterpreterVTable::*report)(DeviceType, Parameters...) const,
           Handles... handles) {
  if (const auto* listener = impl::GPUTrace::get_trace()) {
    OnDevice selected(device);
    ((**listener).*report)(kCUDA, (uintptr_t)handles...);
  }
}
using Trace = impl::PyInterpreterVTable;

// As in torch, each device has 32 streams per priority, handed out in turn.
constexpr int kPriorities = 4, kPoolSize = 32;
constexpr StreamId kFirstHandle = 0x10000, kHandleStep = 0x10;

inline Stream stream_from_pool(Device device, int priority) {
  static std::atomic<unsigned> taken[kMaxDevices * kPriorities];
  unsigned pool = device.index() * kPriorities + std::clamp(-priority, 0, kPriorities - 1);
  unsigned turn = taken[pool]++;
  StreamId id = kFirstHandle + kHandleStep * (pool * kPoolSize + turn % kPoolSize);
  has_context[device.index()] = true;
  if (turn < kPoolSize) trace(device.index(), &Trace::trace_gpu_stream_creation, id);
  return Stream(Stream::UNSAFE, device, id);
}

inline int priority_of(StreamId id) {
  StreamId pool = (id - kFirstHandle) / kHandleStep / kPoolSize;
  return id >= kFirstHandle && pool < kMaxDevices * kPriorities ? -(pool % kPriorities) : 0;
}

}  // namespace simulator
