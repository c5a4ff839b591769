// Hands each kernel to holding/schedule.py, which runs it at once or keeps it for later.
#include <c10/core/InferenceMode.h>

#include <deque>

#include "effects.h"
#include "holding.h"
#include "host_view.h"
#include "kernels.h"

namespace simulator::holding {
namespace {

struct Call {
  const KernelCall& kernel;
  function_ref<void()> run;
  bool has_run = false;
  std::exception_ptr error = nullptr;
  std::vector<int64_t> views = {};
};

// As in holding/bridge.py.
struct Scheduler {
  void (*record)(int device, int64_t stream, const void* event);
  void (*wait)(int device, int64_t stream, const void* event);
  void (*finish_event)(const void* event);
  void (*finish_stream)(int device, int64_t stream);
  void (*finish_device)(int device);
  bool (*is_needed)(void* start, size_t size);
  void (*kernel)(Call* call, int device, int64_t stream, bool can_wait);
} python;

constexpr size_t kMostPreferred = 16;
auto& preferred = forever<std::deque<char*>>();  // Under state_mutex, like the next two.
auto& behind = forever<std::set<std::pair<int, StreamId>>>();
auto& late_error = forever<std::exception_ptr>();

void keep_error(std::exception_ptr error) {
  std::lock_guard lock(state_mutex);
  if (!late_error) late_error = std::move(error);
}

// As on a GPU, a kernel's failure shows in a later call.
void throw_late_error() {
  std::unique_lock lock(state_mutex);
  auto error = std::exchange(late_error, nullptr);
  lock.unlock();
  if (error) std::rethrow_exception(error);
}

bool is_named(const KernelCall& call, std::initializer_list<std::string_view> names) {
  std::string_view full = call.schema.name();
  return full.starts_with("aten::") && std::ranges::find(names, full.substr(6)) != names.end();
}

// -1 for the host's memory.
int gpu_of(const Tensor& tensor) {
  if (tensor.is_cuda()) return tensor.get_device();
  std::lock_guard lock(state_mutex);  // A graph's replay has only aliases.
  Segment* segment = device_memory.segment_at(tensor.storage().data());
  return segment ? segment->stream.device_index() : -1;
}

// The host's memory is used late only by a copy, and only if torch need not gather it first.
bool is_used_late(const KernelCall& call, const Tensor& tensor) {
  if (gpu_of(tensor) >= 0) return true;
  if (!is_named(call, {"copy_"}) || !pinned_memory.contains(tensor.storage().data())) return false;
  const Tensor &to = call.arguments[0].toTensor(), &from = call.arguments[1].toTensor();
  bool is_alike = from.is_non_overlapping_and_dense() && from.dtype() == to.dtype() && from.strides() == to.strides();
  return is_alike || (tensor.is_contiguous() && to.numel() == from.numel());
}

bool can_wait(const KernelCall& call) {
  bool can = !call.waits;
  for (const Argument& result : call.schema.returns()) can &= result.type()->str().starts_with("Tensor");
  for (size_t i = 0; i < call.arguments.size(); i++) {
    const IValue& value = call.arguments[i];
    can &= !(value.isTensor() && is_sparse(value.toTensor()));
    if (is_written(call.schema.arguments()[i]))
      each_tensor(value, [&](const Tensor& tensor) { can &= !tensor.numel() || is_used_late(call, tensor); });
  }
  return can;
}

// As `_views` in holding/bridge.py reads it.
void describe(Call& call, const IValue& value, bool reads, bool writes) {
  each_tensor(value, [&](const Tensor& tensor) {
    auto base = tensor.has_storage() ? int64_t(tensor.storage().data()) : 0;
    if (!base || !tensor.numel() || !is_used_late(call.kernel, tensor)) return;
    int64_t item = tensor.itemsize();
    auto& out = call.views;
    out.insert(out.end(), {base, base + tensor.storage_offset() * item, gpu_of(tensor), int64_t(tensor.scalar_type()), item,
                           reads, writes, tensor.dim()});
    for (int64_t size : tensor.sizes()) out.push_back(size);
    for (int64_t stride : tensor.strides()) out.push_back(stride * item);
  });
}

// Like a GPU's queue it holds addresses, so the allocator can hand its blocks out again.
class Later {
 public:
  explicit Later(const KernelCall& call) : kernel_(call.detached()), inputs_(call.arguments), outputs_(call.results) {
    InsideKernel inside;
    HostView view;
    view.aliases_pinned = true;
    for (Stack* values : {&inputs_, &outputs_}) {
      for (IValue& value : *values) {
        if (value.isDevice() && value.toDevice().is_cuda()) value = Device(kCPU);
        map_tensors(value, [&](const Tensor& tensor) {
          if (!is_sparse(tensor) && !is_used_late(call, tensor)) return frozen(tensor);
          each_tensor(tensor, [&](const Tensor& part) { pages_.push_back(pages_at(part.storage().data())); });
          return view.to_host(tensor);
        });
      }
    }
  }

  void operator()() {
    impl::ForceDispatchKeyGuard as_it_was(keys_);
    InsideKernel inside;
    InferenceMode any_tensor_is_writable;
    kernel_(inputs_);
    std::vector<Tensor> fresh, promised;
    for (const IValue& value : inputs_) each_tensor(value, [&](const Tensor& tensor) { fresh.push_back(tensor); });
    for (const IValue& value : outputs_) each_tensor(value, [&](const Tensor& tensor) { promised.push_back(tensor); });
    for (size_t i = 0; i < promised.size(); i++)
      if (!promised[i].is_same(fresh.at(i))) promised[i].copy_(fresh[i]);
  }

  static std::shared_ptr<void> pages_at(const void* address) {
    if (auto pinned = pinned_memory.memory_at(address)) return pinned;
    std::lock_guard lock(state_mutex);
    Segment* segment = device_memory.segment_at(address);
    return segment ? segment->memory : nullptr;
  }

 private:
  static Tensor frozen(const Tensor& tensor) {
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }

  impl::LocalDispatchKeySet keys_ = impl::tls_local_dispatch_key_set();
  std::function<void(Stack&)> kernel_;
  Stack inputs_, outputs_;
  std::vector<std::shared_ptr<void>> pages_;
};

// resize_ copies into a new block: the old bytes, or with none, whatever the host had.
bool moves_bytes(const KernelCall& call) {
  if (!only_changes_metadata(call.schema)) return true;
  if (!is_named(call, {"resize_"})) return false;
  const Tensor& tensor = call.arguments[0].toTensor();
  size_t elements = 1;
  for (int64_t size : call.arguments[1].toIntVector()) elements *= size;
  return (tensor.storage_offset() + elements) * tensor.itemsize() > tensor.storage().nbytes();
}

// Between two GPUs, torch copies on the source's stream.
Stream stream_of(const KernelCall& call) {
  bool is_from_a_gpu = is_named(call, {"copy_"}) && call.arguments[1].toTensor().is_cuda();
  return is_from_a_gpu ? current_stream(call.arguments[1].toTensor().get_device()) : call.stream;
}

void watch(const KernelCall& kernel, function_ref<void()> run) {
  // Nothing is held back during a capture, whose end undoes writes.
  if (streams.open_captures || !moves_bytes(kernel)) return run();
  Stream stream = stream_of(kernel);
  if (is_named(kernel, {"resize_"}) && kernel.arguments[0].toTensor().storage().nbytes()) {
    finish(stream);
    return run();
  }
  Call call{kernel, run};
  python.kernel(&call, stream.device_index(), stream.id(), can_wait(kernel));
  if (call.error) std::rethrow_exception(call.error);
  if (!call.has_run) run();
  throw_late_error();
}

// The allocator may give any free block of the stream, so it gives one that held work still uses.
DataPtr preferred_block(size_t bytes) {
  std::vector<char*> starts;
  {
    std::lock_guard lock(state_mutex);
    if (behind.empty()) return {};
    for (char* start : preferred) {
      Segment* segment = device_memory.segment_at(start);
      bool fits = segment && segment->small == (bytes <= kMiB);
      if (fits && segment->stream == current_stream() && segment->pool == PoolId()) starts.push_back(start);
    }
  }
  for (char* start : starts)
    if (DataPtr block = device_memory.allocate_at(start, (bytes + 511) / 512 * 512, bytes)) return block;
  return {};
}

}  // namespace

bool is_behind(Stream stream) { return behind.contains({stream.device_index(), stream.id()}); }
void recorded(const void* event, Stream stream) { python.record(stream.device_index(), stream.id(), event); }
void waited(const void* event, Stream stream) { python.wait(stream.device_index(), stream.id(), event); }
void finish(const void* event) { python.finish_event(event), throw_late_error(); }
void finish(Stream stream) { python.finish_stream(stream.device_index(), stream.id()), throw_late_error(); }
void finish(Device device) { python.finish_device(device.index()), throw_late_error(); }

DataPtr allocate(size_t bytes) {
  bool is_ordinary = !device_memory.is_routing();  // A graph relies on what its pool holds.
  DataPtr block = is_ordinary ? preferred_block(bytes) : DataPtr();
  if (!block) block = device_memory.allocate_best_fit(bytes);
  if (!python.is_needed(block.get(), bytes) && is_ordinary) memset(block.get(), kUnwritten, std::min(bytes, kMostUnwritten));
  return block;
}

extern "C" {

void gpucheck_holding_start(const Scheduler* scheduler) {
  python = *scheduler;
  watch_kernels(watch, is_on = true);
}

void gpucheck_holding_stop() {
  watch_kernels(watch, is_on = false);
  std::lock_guard lock(state_mutex);
  preferred.clear();
  late_error = nullptr;
}

// Each is a device and a handle.
void gpucheck_holding_set_behind(const int64_t* streams, size_t count) {
  if (!count) device_memory.reclaim_parked();
  std::lock_guard lock(state_mutex);
  behind.clear();
  for (size_t i = 0; i < count; i++) behind.emplace(streams[2 * i], streams[2 * i + 1]);
}

void gpucheck_holding_prefer(char* start) {
  std::lock_guard lock(state_mutex);
  std::erase(preferred, start);
  preferred.push_front(start);
  if (preferred.size() > kMostPreferred) preferred.pop_back();
}

// After the call has run, its results too.
size_t gpucheck_holding_describe(Call* call, const int64_t** numbers) {
  const KernelCall& kernel = call->kernel;
  bool overwrites = is_named(kernel, {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"});
  call->views.clear();
  for (size_t i = 0; i < kernel.arguments.size(); i++) {
    const Argument& argument = kernel.schema.arguments()[i];
    bool writes = is_written(argument);
    describe(*call, kernel.arguments[i], !(writes && (overwrites || argument.is_out())), writes);
  }
  bool has_results = kernel.phase == KernelCall::kReplay || (call->has_run && !call->error);
  for (size_t i = 0; has_results && i < kernel.results.size(); i++)
    if (!kernel.schema.returns()[i].alias_info()) describe(*call, kernel.results[i], false, true);
  *numbers = call->views.data();
  return call->views.size();
}

bool gpucheck_holding_run(Call* call) {
  call->has_run = true;
  try {
    call->run();
  } catch (...) {
    call->error = std::current_exception();
  }
  return !call->error;
}

Later* gpucheck_holding_keep(Call* call) {
  try {
    return new Later(call->kernel);
  } catch (const std::exception&) {
    return nullptr;
  }
}

// The pages stay until it is dropped.
void gpucheck_holding_run_later(Later* later) {
  try {
    (*later)();
  } catch (...) {
    keep_error(std::current_exception());
  }
}

void gpucheck_holding_drop(Later* later) { delete later; }

std::shared_ptr<void>* gpucheck_holding_keep_pages(const void* base) { return new std::shared_ptr<void>(Later::pages_at(base)); }
void gpucheck_holding_drop_pages(std::shared_ptr<void>* pages) { delete pages; }

void gpucheck_holding_fail(const char* text) { keep_error(std::make_exception_ptr(std::runtime_error(text))); }
}

}  // namespace simulator::holding
