// Logs allocations and ordering calls, those made in C++ included, and switches the tap on and off.
#include "private.h"

#include <c10/core/impl/GPUTrace.h>

#include "log.h"
#include "memory.h"
#include "operators.h"
#include "stashes.h"

namespace gpucheck {
namespace {

using namespace c10;
using namespace c10::impl;

// The GPU trace reports to an "interpreter", of which it only calls the trace_gpu_* methods.
struct Silent : PyInterpreterVTable {
#include "interpreter_stubs.h"
};

// During a callback, the current device is the stream's.
int traced_stream(uintptr_t handle) { return stream_id(current_device(), handle); }

template <class Action>
void if_observing(DeviceType type, Action&& action) {
  if (type == kCUDA && observing()) guarded(action);
}

struct Listener : Silent {
  void trace_gpu_memory_allocation(DeviceType type, uintptr_t address) const override {
    if (type == kCUDA && running && address) guarded([&] { on_allocation(address, current_device(), tick_here(), site_here()); });
  }
  void trace_gpu_memory_deallocation(DeviceType type, uintptr_t address) const override {
    if (type == kCUDA && running) guarded([&] { report_free(address); });
  }
  void trace_gpu_event_record(DeviceType type, uintptr_t event, uintptr_t stream) const override {
    if_observing(type, [&] {
      log_ordering(RECORD, traced_stream(stream), event, site_here());
      note_record_for_stash(event, traced_stream(stream));
    });
  }
  void trace_gpu_event_wait(DeviceType type, uintptr_t event, uintptr_t handle) const override {
    if_observing(type, [&] {
      unstash(event);
      if (hint == HOST_WAITS) return log_ordering(SYNC_EVENT, HOST, event, site_here());
      int stream = traced_stream(handle);
      log_ordering(WAIT, stream, event, site_here());
      on_stream_wait(stream);
    });
  }
  void trace_gpu_event_synchronization(DeviceType type, uintptr_t event) const override {
    if_observing(type, [&] { log_ordering(SYNC_EVENT, HOST, event, site_here()); });
  }
  void trace_gpu_event_deletion(DeviceType type, uintptr_t event) const override {
    if (type == kCUDA && logging) guarded([&] { log_ordering(FORGET_EVENT, HOST, event, 0); });
  }
  void trace_gpu_stream_synchronization(DeviceType type, uintptr_t stream) const override {
    if_observing(type, [&] { log_ordering(SYNC_STREAM, traced_stream(stream), 0, site_here()); });
  }
  void trace_gpu_device_synchronization(DeviceType type) const override {
    if_observing(type, [&] { log_ordering(SYNC_DEVICE, HOST, current_device(), site_here()); });
  }
};

// What the trace leaves out: queries, and the autograd engine's own record_stream.
struct WatchedBackend : VirtualGuardImpl {
  using VirtualGuardImpl::VirtualGuardImpl;

  bool queryEvent(void* event) const override {
    bool done = VirtualGuardImpl::queryEvent(event);
    if (done) if_observing(kCUDA, [&] { log_ordering(SYNC_EVENT, HOST, int64_t(event), site_here()); });
    return done;
  }
  bool queryStream(const Stream& stream) const override {
    bool done = VirtualGuardImpl::queryStream(stream);
    if (done) if_observing(kCUDA, [&] { log_ordering(SYNC_STREAM, stream_id(stream), 0, site_here()); });
    return done;
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    VirtualGuardImpl::recordDataPtrOnStream(data, stream);
    if (running) guarded([&] { on_record_stream(uintptr_t(data.get()), stream_id(stream)); });
  }
  Stream getNewStream(Device device, int priority) const override {
    Stream stream = VirtualGuardImpl::getNewStream(device, priority);
    if (running) guarded([&] { name_stream(stream_id(stream)); });
    return stream;
  }
};

const PyInterpreter* const interpreter = new PyInterpreter(new Listener);
const DeviceGuardImplInterface* backend = nullptr;

}  // namespace

extern "C" {

bool tap_has_trace() { return GPUTrace::get_trace() == interpreter; }

// False if the trace, of which a process has one, is taken.
bool tap_start() {
  if (GPUTrace::get_trace() && !tap_has_trace()) return false;
  follow_forks();
  GPUTrace::gpuTraceState = interpreter;
  GPUTrace::haveState = true;
  auto& registered = device_guard_impl_registry[size_t(kCUDA)];
  if (!backend && registered) registered = new WatchedBackend(backend = registered);
  return running = true;
}

void tap_see_operators() { start_operators(); }

void tap_stop() {
  running = false;
  stop_operators();
  // The watched backend is not deleted, since a device guard on some thread may still hold it.
  if (backend) device_guard_impl_registry[size_t(kCUDA)] = std::exchange(backend, nullptr);
  if (tap_has_trace()) GPUTrace::haveState = false;
  forget_blocks();
}
}

}  // namespace gpucheck
