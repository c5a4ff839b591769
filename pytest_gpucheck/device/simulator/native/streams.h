// Streams and events. Work runs at once, so only torch.cuda._sleep keeps a stream busy.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <unordered_map>

#include "devices.h"
#include "holding.h"

namespace simulator {

using Ticks = std::unordered_map<Stream, uint64_t>;

// The order of one capture's work, to tell whether every stream that joined it was waited for.
struct CaptureOrder {
  uint64_t id = 0;
  bool open = true;
  bool invalidated = false;
  std::unordered_map<Stream, Ticks> seen;
};

struct StreamState {
  double busy_until = 0;
  std::shared_ptr<CaptureOrder> capture;
};

struct Event {
  DeviceIndex device;
  double done_at = 0;
  std::shared_ptr<CaptureOrder> capture = nullptr;
  Ticks seen = {};
  bool is_external = false;  // In a capture it is a node of the graph, and joins no streams.
};

class Streams {
 public:
  std::atomic<int> open_captures = 0;
  std::atomic<int> sync_debug_mode = 0;

  // In seconds. The host does not sit out a wait: the clock jumps instead.
  double now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count() + skipped_;
  }

  // The caller holds state_mutex.
  StreamState& state(Stream stream) { return states_[stream]; }

  std::shared_ptr<CaptureOrder> capture_of(Stream stream) {
    if (!open_captures) return nullptr;
    std::lock_guard lock(state_mutex);
    return state(stream).capture;
  }

  void keep_busy(Stream stream, double seconds) {
    std::lock_guard lock(state_mutex);
    if (auto& own = state(stream); !own.capture) own.busy_until = std::max(own.busy_until, now()) + seconds;
  }

  bool query(Stream stream) {
    check_context();
    {
      std::lock_guard lock(state_mutex);
      refuse_during(state(stream).capture);
      if (state(stream).busy_until > now()) return false;
    }
    if (holding::is_on) holding::finish(stream);
    return true;
  }

  void synchronize(Stream stream) {
    check_context();
    TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
    if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
    {
      std::lock_guard lock(state_mutex);
      refuse_during(state(stream).capture);
      skip_to(state(stream).busy_until);
    }
    trace(stream.device_index(), &Trace::trace_gpu_stream_synchronization, stream.id());
    if (holding::is_on) holding::finish(stream);
  }

  void synchronize(Device device) {
    check_context();
    {
      std::lock_guard lock(state_mutex);
      for (auto& [stream, own] : states_) {
        if (stream.device() != device) continue;
        refuse_during(own.capture);
        skip_to(own.busy_until);
      }
    }
    trace(device.index(), &Trace::trace_gpu_device_synchronization);
    if (holding::is_on) holding::finish(device);
  }

  Event* create_event(DeviceIndex device) {
    auto* event = new Event{device};
    trace(device, &Trace::trace_gpu_event_creation, event);
    return event;
  }

  void destroy(Event* event) {
    trace(event->device, &Trace::trace_gpu_event_deletion, event);
    delete event;
  }

  void record(Event& event, Stream stream) {
    check_context();
    TORCH_CHECK(event.device == stream.device_index(), "Event device ", int(event.device),
                " does not match recording stream's device ", int(stream.device_index()), ".");
    {
      std::lock_guard lock(state_mutex);
      auto& own = state(stream);
      event.done_at = std::max(own.busy_until, now());
      event.capture = event.is_external ? nullptr : own.capture;
      if (own.capture) event.seen = own.capture->seen[stream];
    }
    trace(stream.device_index(), &Trace::trace_gpu_event_record, &event, stream.id());
    if (holding::is_on) holding::recorded(&event, stream);
  }

  void mark_external(Event& event) {
    std::lock_guard lock(state_mutex);
    event.is_external = true;
    event.capture = nullptr;
  }

  void wait(Event& event, Stream stream) {
    check_context();
    {
      std::lock_guard lock(state_mutex);
      auto& own = state(stream);
      bool is_captured = event.capture && event.capture->open;
      if (own.capture && !is_captured && !event.is_external)
        refuse(*own.capture, kCaptureIsolation, "dependency created on uncaptured work in another stream");
      own.busy_until = std::max(own.busy_until, event.done_at);
      if (is_captured) {  // Waiting for captured work joins the capture.
        if (stream.id() == 0)
          refuse(*event.capture, kCaptureImplicit, "operation would make the legacy stream depend on a capturing blocking stream");
        if (own.capture && own.capture != event.capture)
          refuse(*own.capture, kCaptureMerge, "operation would result in a merge of separate capture sequences");
        own.capture = event.capture;
        auto& seen = own.capture->seen[stream];
        for (auto [other, tick] : event.seen) seen[other] = std::max(seen[other], tick);
      }
    }
    trace(stream.device_index(), &Trace::trace_gpu_event_wait, &event, stream.id());
    if (holding::is_on) holding::waited(&event, stream);
  }

  bool query(Event& event) {
    check_context();
    {
      std::lock_guard lock(state_mutex);
      refuse_captured(event);
      if (event.done_at > now()) return false;
    }
    if (holding::is_on) holding::finish(&event);
    return true;
  }

  void synchronize(Event& event) {
    check_context();
    {
      std::lock_guard lock(state_mutex);
      refuse_captured(event);
      skip_to(event.done_at);
    }
    trace(event.device, &Trace::trace_gpu_event_synchronization, &event);
    if (holding::is_on) holding::finish(&event);
  }

  // What torch does around a copy between two devices.
  void fence(Device first, Device then) {
    Event* event = create_event(first.index());
    record(*event, current_stream(first.index()));
    wait(*event, current_stream(then.index()));
    destroy(event);
  }

  // The caller holds state_mutex.
  void skip_to(double time) { skipped_ = skipped_ + std::max(0.0, time - now()); }

 private:
  [[noreturn]] static void refuse(CaptureOrder& capture, CudaError code, const char* text) {
    capture.invalidated = true;
    fail(code, text);
  }

  static void refuse_during(const std::shared_ptr<CaptureOrder>& capture) {
    if (capture) refuse(*capture, kCaptureUnsupported, "operation not permitted when stream is capturing");
  }

  static void refuse_captured(Event& event) {
    if (event.capture && event.capture->open)
      refuse(*event.capture, kCapturedEvent, "operation not permitted on an event last recorded in a capturing stream");
  }

  std::unordered_map<Stream, StreamState> states_;
  std::atomic<double> skipped_ = 0;
};

inline Streams& streams = forever<Streams>();

}  // namespace simulator
