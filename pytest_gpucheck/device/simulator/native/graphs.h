// CUDA graphs. A captured kernel runs, since later ones need the shapes of its results, and what it wrote is
// undone when the capture ends. A replay runs the kernels again on the same addresses.
#pragma once
#include <ATen/record_function.h>
#include <c10/core/Storage.h>

#include "generator.h"
#include "memory.h"
#include "pinned.h"

namespace simulator {

class Graph {
 public:
  ~Graph() { reset(); }

  // The graph that is capturing the work of `stream`, if any.
  static Graph* capturing(Stream stream) {
    auto capture = std::static_pointer_cast<Capture>(streams.capture_of(stream));
    if (capture && capture->invalidated) fail_as_invalidated();
    return capture ? capture->graph : nullptr;
  }

  // A replay would copy from or to memory that may be paged out, or gone.
  static void require_pinned(const Storage& host, Device device) {
    TORCH_CHECK(!streams.capture_of(current_stream(device.index())) || pinned_memory.contains(host.data()),
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. ",
                "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True.");
  }

  void begin(PoolId pool) {
    static std::atomic<uint64_t> captures = 0;
    Stream stream = current_stream();
    check_context();
    TORCH_CHECK(!capture_ && !ready_, "This CUDAGraph instance already owns a captured graph. ",
                "To capture a new graph, create a new instance.");
    TORCH_CHECK(stream.id() != 0, "CUDA graphs must be captured on a non-default stream. ",
                "(However, after capture, it's ok to replay them on the default stream.)");
    if (streams.capture_of(stream)) fail(kIllegalState, "the operation cannot be performed in the present state");
    capture_ = std::make_shared<Capture>(this, stream);
    capture_->id = ++captures;
    {
      std::lock_guard lock(state_mutex);
      capture_->seen[stream] = {};
      streams.state(stream).capture = capture_;
      streams.open_captures++;
    }
    pool_ = pool, device_ = stream.device_index();
    device_memory.begin_routing(pool, [own = capture_](Stream other) { return streams.state(other).capture == own; });
  }

  void end() {
    TORCH_CHECK(capture_, "Called CUDAGraph::capture_end without a preceding call to capture_begin.");
    TORCH_CHECK(current_stream() == capture_->origin, "Capture must end on the same stream it began on.");
    auto capture = close();
    if (capture->invalidated) fail_as_invalidated();
    for (auto& [stream, seen] : capture->seen)
      if (capture->seen[capture->origin][stream] < seen[stream]) fail(kCaptureUnjoined, "capturing stream has unjoined work");
    ready_ = true;
  }

  void replay() {
    check_context();
    TORCH_CHECK(ready_, "Called CUDAGraph::replay without a preceding successful capture.");
    OnDevice own(device_);
    TORCH_CHECK(!streams.capture_of(current_stream()), "Cannot prepare for replay during capturing stage.");
    at::DisableRecordFunctionGuard unobserved;
    for (auto& kernel : kernels_) kernel();
  }

  void reset() {
    if (capture_) close();
    if (pool_) device_memory.add_pool_users(*pool_, -1);
    pool_.reset();
    ready_ = false;
    kernels_.clear();
    kept_.clear();
  }

  size_t size() const { return kernels_.size(); }

  void add_kernel(Stream stream, std::function<void()> kernel) {
    std::lock_guard lock(state_mutex);
    capture_->seen[stream][stream]++;
    kernels_.push_back(std::move(kernel));
  }

  // The block itself stays free to be reused, as on a GPU.
  void will_use(const Storage& storage) {
    shadow::capture_uses(shadow::View(*storage.unsafeGetStorageImpl()));
    std::shared_ptr<void> owner = pinned_memory.memory_at(storage.data());
    std::lock_guard lock(state_mutex);
    if (Segment* segment = device_memory.segment_at(storage.data())) owner = segment->memory;
    kept_.insert(owner ? std::move(owner) : std::make_shared<Storage>(storage));
  }

  void will_write(const Storage& storage) {
    will_use(storage);
    will_write((char*)storage.mutable_data(), storage.nbytes());
  }

  void will_write(char* start, size_t size) {
    shadow::capture_uses(shadow::View(start, size));
    std::shared_ptr<void> pinned = pinned_memory.memory_at(start);
    std::lock_guard lock(state_mutex);
    if (!start || !capture_->saved.emplace(start, size).second) return;
    Segment* segment = device_memory.segment_at(start);
    kept_.insert(segment ? segment->memory : pinned);
    capture_->undo.push_back([start, bytes = std::string(start, size)] { bytes.copy(start, bytes.size()); });
  }

  // A capture computes nothing, so a result is undefined until a replay writes it.
  void will_make(const Storage& result) {
    shadow::allocated(*result.unsafeGetStorageImpl());
    will_write(result);
  }

  void will_draw(const std::shared_ptr<RandomState>& state) {
    std::lock_guard lock(state_mutex);
    capture_->undo.push_back([state, offset = state->offset.load()] { state->offset = offset; });
  }

 private:
  struct Capture : CaptureOrder {
    Capture(Graph* graph, Stream origin) : graph(graph), origin(origin) {}
    Graph* graph;
    Stream origin;
    std::set<std::pair<char*, size_t>> saved;
    std::vector<std::function<void()>> undo;
  };

  [[noreturn]] static void fail_as_invalidated() {
    fail(kCaptureInvalidated, "operation failed due to a previous error during capture");
  }

  std::shared_ptr<Capture> close() {
    device_memory.end_routing(*pool_);
    if (streams.open_captures == 1) shadow::captures_ended();
    std::lock_guard lock(state_mutex);
    for (auto& entry : capture_->seen) streams.state(entry.first).capture = nullptr;
    for (auto& undo = capture_->undo; !undo.empty(); undo.pop_back()) undo.back()();
    capture_->open = false;
    streams.open_captures--;
    return std::exchange(capture_, nullptr);
  }

  std::shared_ptr<Capture> capture_;
  std::optional<PoolId> pool_;
  DeviceIndex device_ = 0;
  bool ready_ = false;
  std::vector<std::function<void()>> kernels_;
  std::set<std::shared_ptr<void>> kept_;
};

}  // namespace simulator
