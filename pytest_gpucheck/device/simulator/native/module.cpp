// What Python sees of the simulator.
#include <c10/util/Registry.h>

#include <thread>

#include "backend.h"
#include "entries.h"
#include "graphs.h"
#include "python.h"
#include "workspaces.h"

// From reducer_timer.hpp, which includes all of the profiler. A timer only passes through our hands.
namespace c10d {
struct AnyTimer {};
c10::Registry<c10::DeviceType, std::unique_ptr<AnyTimer>, c10::Device>* TimerRegistry();
}  // namespace c10d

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
void unlock_legacy_type(PyObject* type, PyObject* dtype, PyObject* layout) {
  struct TensorType {
    PyTypeObject type;
    PyObject *dtype, *layout;
    bool is_cuda;
  };
  auto* fields = reinterpret_cast<TensorType*>(type);
  if (fields->dtype == dtype && fields->layout == layout) fields->is_cuda = false;
}

// A Python object that any thread may drop.
std::shared_ptr<PyObject> shared(PyObject* object) {
  return {Py_NewRef(object), [](PyObject* dropped) {
            if (!Py_IsInitialized()) return;
            python::WithGil gil;
            Py_DECREF(dropped);
          }};
}

// For kernels that bypass the dispatcher. It is called before the kernel first runs.
void capture_call(PyObject* kernel, const std::vector<uintptr_t>& storages) {
  Graph* graph = Graph::capturing(current_stream());
  if (!graph) return;
  for (uintptr_t address : storages) graph->will_write(storage_at(address));
  graph->add_kernel(current_stream(), [kernel = shared(kernel)] {
    python::WithGil gil;
    python::Owned result{python::checked(PyObject_CallNoArgs(kernel.get()))};
  });
}

// Making Python objects can free a tensor, so the lock is released first.
PyObject* list_segments() {
  struct Row {
    Stream stream;
    const char* start;
    size_t size;
    bool small;
    PoolId pool;
    std::vector<std::array<uint64_t, 5>> blocks{};
  };
  std::vector<Row> rows;
  std::unique_lock lock(state_mutex);
  for (auto& [start, segment] : device_memory.segments) {
    rows.push_back({segment.stream, start, segment.size, segment.small, segment.pool});
    for (Block* block = segment.first; block; block = block->next)
      rows.back().blocks.push_back({uintptr_t(block->start), block->size, block->requested, block->state, block->serial});
  }
  lock.unlock();
  std::vector<PyObject*> segments;
  for (const Row& row : rows)
    segments.push_back(Py_BuildValue("ikklN(KK)N", row.stream.device_index(), row.start, row.size, row.stream.id(),
                                     python::to(row.small), row.pool.first, row.pool.second, python::to(row.blocks)));
  return python::to(segments);
}

void set_historian(PyObject* callback) {
  static PyObject* historian = nullptr;
  Py_XSETREF(historian, Py_NewRef(callback));
  device_memory.historian = callback == Py_None ? nullptr : +[](const Block& block, bool allocated) {
    if (!Py_IsInitialized()) return;
    python::WithGil gil;
    PyObject *type, *pending, *traceback;
    PyErr_Fetch(&type, &pending, &traceback);  // Tensors are freed while exceptions propagate.
    Stream stream = block.segment->stream;
    PyObject* result = PyObject_CallFunction(historian, "Nkikkl", python::to(allocated), block.serial, stream.device_index(),
                                             block.start, block.requested, stream.id());
    if (result) Py_DECREF(result);
    else PyErr_WriteUnraisable(historian);
    PyErr_Restore(type, pending, traceback);
  };
}

PyObject* host_stats() {
  at::HostStats stats = pinned_memory.get_stats();
  auto row = [](const CachingAllocator::Stat& stat) {
    return Py_BuildValue("{slslslsl}", "current", stat.current, "peak", stat.peak, "allocated", stat.allocated, "freed", stat.freed);
  };
  return Py_BuildValue("{sNsNsNsNslsl}", "allocations", row(stats.allocations), "allocated_bytes", row(stats.allocated_bytes),
                       "active_requests", row(stats.active_requests), "active_bytes", row(stats.active_bytes),
                       "num_host_alloc", stats.num_host_alloc, "num_host_free", stats.num_host_free);
}

struct Module {
  void def(const char* name, auto function) { python::define(object, name, +function); }
  PyObject* object;
};

void bind_setup(Module m) {
  m.def("install", install);
  m.def("register_kernels", register_kernels);
  m.def("read_operator_rules", read_operator_rules);
  m.def("attention_fits", attention_fits);
  m.def("kernels_work", kernels_work);
  m.def("drain_autograd_threads", [] {
    python::WithoutGil released;
    drain_autograd_threads();
  });
  m.def("take_gaps", [] {
    std::lock_guard lock(forever<Gaps>().mutex);
    return std::exchange(forever<Gaps>().asked_for, {});
  });
}

void bind_devices(Module m) {
  m.def("device_count", [] { return device_count; });
  m.def("set_device_count", [](int count) { device_count = count; });
  m.def("current_device", [] { return int(gpu().index()); });
  m.def("has_context", [](int device) { return has_context[gpu(device).index()].load(); });
  m.def("check_context", check_context);
  m.def("current_stream", [](int device) { return current_stream(device).id(); });
  m.def("priority_of", priority_of);
  m.def("is_capturing", [] { return device_count && streams.capture_of(current_stream()); });
  m.def("keep_busy", [](double seconds) { streams.keep_busy(current_stream(), seconds); });
  m.def("elapsed_time", [](uintptr_t start, uintptr_t end) { return Guard().elapsedTime((void*)start, (void*)end, 0); });
  m.def("mark_external", [](uintptr_t event) { streams.mark_external(*(Event*)event); });
  m.def("sync_debug_mode", [] { return streams.sync_debug_mode.load(); });
  m.def("set_sync_debug_mode", [](int mode) { streams.sync_debug_mode = mode; });
  m.def("set_sticky_error", [](PyObject* text) {
    sticky_error = text == Py_None ? nullptr : new std::string(python::from<std::string>(text));
  });
  m.def("set_bad_fork", [] { is_bad_fork = true; });
}

void bind_memory(Module m) {
  m.def("resize_storage", resize_storage);
  m.def("unlock_legacy_type", unlock_legacy_type);
  m.def("place_in", place_in);
  PyModule_AddObject(m.object, "find_allocation", python::to(uintptr_t(&find_allocation)));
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

void bind_graphs(Module m) {
  m.def("new_graph", [] { return PyCapsule_New(new Graph, nullptr, [](PyObject* own) { delete (Graph*)PyCapsule_GetPointer(own, nullptr); }); });
  m.def("begin_graph", [](Graph* graph, PoolId pool) { graph->begin(pool); });
  m.def("end_graph", [](Graph* graph) { return graph->end(), graph->size(); });
  m.def("reset_graph", [](Graph* graph) { graph->reset(); });
  m.def("replay_graph", [](Graph* graph) {
    python::WithoutGil released;
    graph->replay();
  });
  m.def("capture_call", capture_call);
  m.def("capture_bytes", [](uintptr_t start, size_t size) { Graph::capturing(current_stream())->will_write((char*)start, size); });
}

}  // namespace
}  // namespace simulator

PyMODINIT_FUNC PyInit_gpucheck_simulator() {
  using namespace simulator;
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "gpucheck_simulator", nullptr, -1};
  Module module{PyModule_Create(&definition)};
  for (auto bind : {bind_setup, bind_devices, bind_memory, bind_graphs}) bind(module);
  return module.object;
}
