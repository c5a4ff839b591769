// What Python sees of the simulator. The units are few, since torch's headers take most of the time to compile.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <thread>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"
#include "entries.h"
#include "graphs.h"
#include "workspaces.h"

namespace py = pybind11;
using namespace py::literals;

namespace simulator {
namespace {

void install(int devices, int capability, size_t capacity, std::string gap_prefix) {
  device_count = devices;
  compute_capability = capability;
  device_memory.capacity = capacity;
  forever<Gaps>().prefix = std::move(gap_prefix);
  install_backend();
  install_kernels();
  // DistributedDataParallel times itself with raw CUDA events; give it the CPU's timer.
  c10d::TimerRegistry()->Register(
      kCUDA, [](Device) { return c10d::TimerRegistry()->Create(kCPU, Device(kCPU)); }, REGISTRY_PREFERRED);
}

void resize_storage(uintptr_t address, size_t bytes) {
  auto* storage = (StorageImpl*)address;
  TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
  OnDevice selected(storage->device().index());
  if (holding::is_on && bytes && storage->data()) holding::finish(current_stream());
  shadow::Resizing resizing(*storage);
  DataPtr resized = device_memory.allocate(bytes);
  if (resized && storage->data()) memcpy(resized.get(), storage->data(), std::min(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(resized));
  storage->set_nbytes(bytes);
  resizing.finish(false);
}

Storage storage_at(uintptr_t address) { return Storage(intrusive_ptr<StorageImpl>::reclaim_copy((StorageImpl*)address)); }

// Makes a device storage use the bytes of a CPU storage.
void place_in(uintptr_t device_address, uintptr_t host_address) {
  Storage device = storage_at(device_address), host = storage_at(host_address);
  if (device.data()) memcpy(host.mutable_data(), device.data(), device.nbytes());
  auto release = [](void* owner) {
    std::unique_ptr<Storage> host(static_cast<Storage*>(owner));
    std::lock_guard lock(state_mutex);
    device_memory.shared.extract((const char*)host->data());
  };
  {
    std::lock_guard lock(state_mutex);
    device_memory.shared.emplace((const char*)host.data(), std::pair(host.nbytes(), device.device().index()));
  }
  device.set_data_ptr_noswap(DataPtr(host.mutable_data(), new Storage(host), release, device.device()));
  device.set_nbytes(host.nbytes());
}

// The caller holds state_mutex.
Block* block_at(const char* address) {
  Segment* segment = device_memory.segment_at(address);
  Block* block = segment ? segment->first : nullptr;
  while (block && block->start + block->size <= address) block = block->next;
  return block && block->state != Block::kFree && address < block->start + block->requested ? block : nullptr;
}

// As Allocation in ptx/native/interface.h.
struct Allocation {
  const char* start;
  size_t size;
  int64_t device, element;
};

bool find_allocation(const char* address, Allocation* found) {
  if (auto [start, size] = pinned_memory.range_at(address); size) return *found = {start, size, -1, 0}, true;
  std::lock_guard lock(state_mutex);
  if (Block* block = block_at(address)) {
    constexpr ScalarType floats[] = {kHalf, kBFloat16, kFloat, kDouble};
    int64_t element = block->storage ? (std::ranges::find(floats, block->dtype) - floats + 1) % 5 : 0;
    return *found = {block->start, block->requested, block->segment->stream.device_index(), element}, true;
  }
  auto after = device_memory.shared.upper_bound(address);
  if (after == device_memory.shared.begin()) return false;
  auto [start, storage] = *--after;
  return *found = {start, storage.first, storage.second, 0}, address < start + storage.first;
}

// For UntypedStorage._new_with_weak_ptr; it is valid until the block is reused. 0 if there is no storage.
uintptr_t weak_storage_at(uintptr_t address) {
  std::lock_guard lock(state_mutex);
  Block* block = block_at((const char*)address);
  return block && block->storage ? uintptr_t(block->storage->_unsafe_get_target()) : 0;
}

// A CPU build refuses to construct torch.cuda.FloatTensor and its kin by this flag alone.
void unlock_legacy_type(py::object type) {
  struct TensorType {
    PyTypeObject type;
    PyObject *dtype, *layout;
    bool is_cuda;
  };
  auto* fields = reinterpret_cast<TensorType*>(type.ptr());
  if (fields->dtype == type.attr("dtype").ptr() && fields->layout == type.attr("layout").ptr()) fields->is_cuda = false;
}

// A Python object that any thread may drop.
std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* dropped) {
            if (!Py_IsInitialized()) return;
            py::gil_scoped_acquire gil;
            delete dropped;
          }};
}

// For kernels that bypass the dispatcher. It is called before the kernel first runs.
void capture_call(py::function kernel, const std::vector<uintptr_t>& storages) {
  Graph* graph = Graph::capturing(current_stream());
  if (!graph) return;
  for (uintptr_t address : storages) graph->will_write(storage_at(address));
  graph->add_kernel(current_stream(), [kernel = shared(std::move(kernel))] {
    py::gil_scoped_acquire gil;
    (*kernel)();
  });
}

auto list_segments() {
  using BlockRow = std::tuple<uintptr_t, size_t, size_t, int, uint64_t>;
  std::vector<std::tuple<int, uintptr_t, size_t, StreamId, bool, PoolId, std::vector<BlockRow>>> rows;
  std::lock_guard lock(state_mutex);
  for (auto& [start, segment] : device_memory.segments) {
    std::vector<BlockRow> blocks;
    for (Block* block = segment.first; block; block = block->next)
      blocks.emplace_back(uintptr_t(block->start), block->size, block->requested, block->state, block->serial);
    rows.emplace_back(segment.stream.device_index(), uintptr_t(start), segment.size, segment.stream.id(), segment.small,
                      segment.pool, std::move(blocks));
  }
  return rows;
}

void set_historian(py::object callback) {
  static py::object& historian = forever<py::object>();
  historian = callback;
  device_memory.historian = callback.is_none() ? nullptr : +[](const Block& block, bool allocated) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    py::error_scope pending;  // Tensors are freed while exceptions propagate.
    Stream stream = block.segment->stream;
    try {
      historian(allocated, block.serial, int(stream.device_index()), uintptr_t(block.start), block.requested, stream.id());
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("gpucheck's memory history");
    }
  };
}

py::dict host_stats() {
  at::HostStats stats = pinned_memory.get_stats();
  auto row = [](const CachingAllocator::Stat& stat) {
    return py::dict("current"_a = stat.current, "peak"_a = stat.peak, "allocated"_a = stat.allocated, "freed"_a = stat.freed);
  };
  return py::dict("allocations"_a = row(stats.allocations), "allocated_bytes"_a = row(stats.allocated_bytes),
                  "active_requests"_a = row(stats.active_requests), "active_bytes"_a = row(stats.active_bytes),
                  "num_host_alloc"_a = stats.num_host_alloc, "num_host_free"_a = stats.num_host_free);
}

void raise_as_torch_does(std::exception_ptr thrown) {
  auto raise = [](const char* type, const Error& error) {
    PyErr_SetString(py::module_::import("torch").attr(type).ptr(), error.what_without_backtrace());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const AcceleratorError& error) {
    raise("AcceleratorError", error);
  } catch (const OutOfMemoryError& error) {
    raise("OutOfMemoryError", error);
  } catch (const NotImplementedError& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what_without_backtrace());
  } catch (const Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

void bind_devices(py::module_& m) {
  m.def("device_count", [] { return device_count; });
  m.def("current_device", [] { return int(gpu().index()); });
  m.def("has_context", [](int device) { return has_context[gpu(device).index()].load(); });
  m.def("current_stream", [](int device) { return current_stream(device).id(); });
  m.def("priority_of", priority_of);
  m.def("is_capturing", [] { return device_count && streams.capture_of(current_stream()); });
  m.def("keep_busy", [](double seconds) { streams.keep_busy(current_stream(), seconds); });
  m.def("elapsed_time", [](uintptr_t start, uintptr_t end) { return Guard().elapsedTime((void*)start, (void*)end, 0); });
  m.def("mark_external", [](uintptr_t event) { streams.mark_external(*(Event*)event); });
  m.def("sync_debug_mode", [] { return streams.sync_debug_mode.load(); });
  m.def("set_sync_debug_mode", [](int mode) { streams.sync_debug_mode = mode; });
  m.def("set_sticky_error", [](std::optional<std::string> text) { sticky_error = text ? new std::string(*text) : nullptr; });
  m.def("host_seed", host_seed);
}

void bind_memory(py::module_& m) {
  m.def("resize_storage", resize_storage);
  m.def("unlock_legacy_type", unlock_legacy_type);
  m.def("place_in", place_in);
  m.attr("find_allocation") = uintptr_t(&find_allocation);
  m.def("weak_storage_at", weak_storage_at);
  m.def("segments", list_segments);
  m.def("set_historian", set_historian);
  m.def("memory_fraction", [](int device) { return device_memory.fractions[gpu(device).index()]; });
  m.def("set_memory_fraction", [](double share, int device) { device_memory.fractions[gpu(device).index()] = share; });
  m.def("begin_pool", [](int device, PoolId pool, bool this_thread_only) {
    device_memory.begin_routing(pool, [=, thread = std::this_thread::get_id()](Stream stream) {
      return stream.device_index() == device && (!this_thread_only || thread == std::this_thread::get_id());
    });
  });
  m.def("end_pool", [](PoolId pool) { device_memory.end_routing(pool); });
  m.def("add_pool_users", [](PoolId pool, int change) { return device_memory.add_pool_users(pool, change); });
  m.def("pin", [](uintptr_t start, size_t bytes) { return pinned_memory.pin((void*)start, bytes); });
  m.def("unpin", [](uintptr_t start) { return pinned_memory.unpin((void*)start); });
  m.def("set_workspace_size", [](size_t bytes) { workspaces.bytes = bytes; });
  m.def("clear_workspaces", [] { workspaces.clear(); });
  m.def("host_stats", host_stats);
  m.def("reset_accumulated_host_stats", [] { pinned_memory.reset_accumulated_stats(); });
  m.def("reset_peak_host_stats", [] { pinned_memory.reset_peak_stats(); });
}

}  // namespace
}  // namespace simulator

PYBIND11_MODULE(gpucheck_simulator, m) {
  using namespace simulator;
  py::register_local_exception_translator(raise_as_torch_does);
  m.def("install", install);
  m.def("register_kernels", register_kernels);
  m.def("read_operator_rules", read_operator_rules);
  m.def("attention_fits", attention_fits);
  m.def("kernels_work", kernels_work);
  m.def("drain_autograd_threads", drain_autograd_threads, py::call_guard<py::gil_scoped_release>());
  m.def("take_gaps", [] {
    std::lock_guard lock(forever<Gaps>().mutex);
    return std::exchange(forever<Gaps>().asked_for, {});
  });
  bind_devices(m);
  bind_memory(m);
  m.def("capture_call", capture_call);
  m.def("capture_bytes", [](uintptr_t start, size_t size) { Graph::capturing(current_stream())->will_write((char*)start, size); });
  m.def("check_context", check_context);
  py::class_<Graph>(m, "Graph", py::module_local())
      .def(py::init())
      .def("begin", &Graph::begin)
      .def("end", &Graph::end)
      .def("replay", &Graph::replay, py::call_guard<py::gil_scoped_release>())
      .def("reset", &Graph::reset)
      .def("size", &Graph::size);
}
