// What an extension imports from libc10_cuda and libtorch_cuda. Torch's own declarations need CUDA's
// headers, so those here repeat them: only their names, parameters and layouts have to agree.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <atomic>
#include <cstring>
#include <unordered_map>

#include "allocator_slots.h"
#include "bridge.h"

using bridge::backend;
using bridge::gpu;
using c10::DeviceIndex;

enum cudaError : int;
struct cudaDeviceProp;

namespace {

void check(int error) {
  if (error) bridge::raise_error(error);
}

[[noreturn]] void missing(const char* name) { bridge::raise_error(bridge::ask("missing", name)); }

// Stands where torch expects a CUDAAllocator, whose table of virtual functions differs between versions.
struct CachingAllocator final : c10::DeviceAllocator {
  static c10::DeviceAllocator& real() { return *c10::getDeviceAllocator(c10::kCUDA); }

  c10::DataPtr allocate(size_t bytes) override { return real().allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { real().copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t pool) override { real().emptyCache(pool); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { backend().recordDataPtrOnStream(data, stream); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override { return real().getDeviceStats(device); }
  void resetAccumulatedStats(DeviceIndex device) override { real().resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { real().resetPeakStats(device); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override { return real().getMemoryInfo(device); }

  virtual void* raw_alloc(size_t bytes) {
    c10::DataPtr data = allocate(bytes);
    void* address = data.get();
    std::lock_guard lock(bridge::tables_mutex);
    return raw.emplace(address, std::move(data)), address;
  }
  virtual void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
    bridge::OnStream selected(stream);
    return raw_alloc(bytes);
  }
  virtual void raw_delete(void* address) {
    std::unique_lock lock(bridge::tables_mutex);
    auto freed = raw.extract(address);
    lock.unlock();  // Freeing calls listeners.
  }
#define SLOT(number, name) \
  virtual void slot_##number() { missing("c10::cuda::CUDACachingAllocator::" #name); }
  SLOTS_BEFORE_RECORD_STREAM
  virtual void record_cuda_stream(const c10::DataPtr& data, c10::Stream stream) { recordStream(data, stream); }
  SLOTS_AFTER_RECORD_STREAM

  std::unordered_map<void*, c10::DataPtr> raw;
};

CachingAllocator& the_allocator = *new CachingAllocator;

}  // namespace

#pragma GCC visibility push(protected)

namespace c10::cuda {

namespace CUDACachingAllocator {
__attribute__((visibility("default"))) std::atomic<void*> allocator{&the_allocator};
}

DeviceIndex device_count() noexcept { return backend().deviceCount(); }
DeviceIndex device_count_ensure_non_zero() { return gpu(), device_count(); }
DeviceIndex current_device() { return gpu().index(); }
int GetDeviceCount(int* count) { return *count = device_count(), 0; }
int GetDevice(DeviceIndex* device) { return bridge::attempt([&] { *device = current_device(); }); }
int SetDevice(DeviceIndex device, bool) { return bridge::attempt([&] { backend().setDevice(gpu(device)); }); }
int MaybeSetDevice(DeviceIndex device) { return SetDevice(device, false); }
void set_device(DeviceIndex device, bool) { backend().setDevice(gpu(device)); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return backend().exchangeDevice(gpu(device)).index(); }
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void SetTargetDevice() {}
void device_synchronize() { backend().synchronizeDevice(current_device()); }
void warn_or_error_on_sync() {}  // The simulator's own wait does that.
bool hasPrimaryContext(DeviceIndex device) { return at::detail::getCUDAHooks().hasPrimaryContext(device); }

struct CUDAStream {
  Stream stream_;
  cudaStream_t stream() const;
  bool query() const;
  void synchronize() const;
};
cudaStream_t CUDAStream::stream() const { return bridge::handle_of(stream_); }
bool CUDAStream::query() const { return backend().queryStream(stream_); }
void CUDAStream::synchronize() const { backend().synchronizeStream(stream_); }
CUDAStream getCurrentCUDAStream(DeviceIndex device) { return {backend().getStream(gpu(device))}; }
CUDAStream getDefaultCUDAStream(DeviceIndex device) { return {backend().getDefaultStream(gpu(device))}; }
CUDAStream getStreamFromPool(int priority, DeviceIndex device) { return {backend().getNewStream(gpu(device), priority)}; }
CUDAStream getStreamFromPool(bool is_urgent, DeviceIndex device) { return getStreamFromPool(is_urgent ? -3 : 0, device); }
CUDAStream getStreamFromExternal(cudaStream_t handle, DeviceIndex device) {
  return {Stream(Stream::UNSAFE, gpu(device), bridge::stream_of(handle).id())};
}
void setCurrentCUDAStream(CUDAStream stream) { backend().exchangeStream(stream.stream_); }
std::ostream& operator<<(std::ostream& out, const CUDAStream& stream) { return out << stream.stream_; }

// Since torch 2.14.
struct CUDAErrorLogCapture {
  CUDAErrorLogCapture() noexcept;
  std::string get_error_log_suffix() noexcept;
};
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept {}
std::string CUDAErrorLogCapture::get_error_log_suffix() noexcept { return ""; }
void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool, CUDAErrorLogCapture*) { check(error); }
void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool) { check(error); }
const char* get_cuda_check_suffix() noexcept { return ""; }
const char* get_cuda_async_error_suffix(cudaError) noexcept { return ""; }
std::string get_cuda_error_help(cudaError) noexcept { return ""; }

}  // namespace c10::cuda

namespace at {

// The object is the simulator's generator, whose state is a seed and an offset too.
struct CUDAGeneratorImpl : c10::GeneratorImpl {
  static c10::DeviceType device_type();
  uint64_t philox_offset_per_thread() const;
  void set_philox_offset_per_thread(uint64_t offset);
  std::pair<uint64_t, uint64_t> philox_engine_inputs(uint64_t increment);
  PhiloxCudaState philox_cuda_state(uint64_t increment);
};
c10::DeviceType CUDAGeneratorImpl::device_type() { return kCUDA; }
uint64_t CUDAGeneratorImpl::philox_offset_per_thread() const { return get_offset(); }
void CUDAGeneratorImpl::set_philox_offset_per_thread(uint64_t offset) { set_offset(offset); }
std::pair<uint64_t, uint64_t> CUDAGeneratorImpl::philox_engine_inputs(uint64_t increment) {
  int is_capturing = 0;
  check(bridge::ask("capture_status", &is_capturing));
  if (is_capturing) missing("random numbers inside a CUDA graph");
  uint64_t offset = get_offset();
  set_offset(offset + (increment + 3) / 4 * 4);
  return {current_seed(), offset};
}
PhiloxCudaState CUDAGeneratorImpl::philox_cuda_state(uint64_t increment) {
  auto [seed, offset] = philox_engine_inputs(increment);
  return PhiloxCudaState(seed, offset);
}

namespace cuda {

cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
  cudaDeviceProp* kept = nullptr;
  check(bridge::ask("kept_description", &kept, gpu(device).index()));
  return kept;
}
cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }
int warp_size() { return 32; }
bool canDeviceAccessPeer(DeviceIndex device, DeviceIndex peer) { return device != peer; }
c10::Allocator* getCUDADeviceAllocator() { return &the_allocator; }

namespace detail {
const Generator& getDefaultCUDAGenerator(DeviceIndex device) { return at::detail::getCUDAHooks().getDefaultGenerator(device); }
Generator createCUDAGenerator(DeviceIndex device) { return at::detail::getCUDAHooks().getNewGenerator(gpu(device).index()); }
}  // namespace detail

}  // namespace cuda

namespace detail {

TensorBase empty_cuda(IntArrayRef size, ScalarType dtype, std::optional<Device> device, std::optional<MemoryFormat> format) {
  c10::DeviceGuard selected(device.value_or(kCUDA));
  return empty_generic(size, &the_allocator.real(), DispatchKeySet(DispatchKey::CUDA), dtype, format);
}
TensorBase empty_cuda(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                      std::optional<bool>, std::optional<MemoryFormat> format) {
  return empty_cuda(size, c10::dtype_or_default(dtype), device, format);
}
TensorBase empty_cuda(IntArrayRef size, const TensorOptions& options) {
  return empty_cuda(size, options.dtype().toScalarType(), options.device_opt(), options.memory_format_opt());
}

}  // namespace detail
}  // namespace at

// Torch's stable C interface. Each returns 0, or 1 for an error.
extern "C" {

int aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  return !!bridge::attempt([&] { *stream = c10::cuda::getCurrentCUDAStream(device).stream(); });
}
int torch_set_current_cuda_stream(cudaStream_t stream, int32_t device) {
  return !!bridge::attempt([&] { setCurrentCUDAStream(c10::cuda::getStreamFromExternal(stream, device)); });
}
int torch_get_cuda_stream_from_pool(bool is_urgent, int32_t device, void** stream) {
  return !!bridge::attempt([&] { *stream = c10::cuda::getStreamFromPool(is_urgent, device).stream(); });
}
int torch_cuda_stream_synchronize(cudaStream_t stream, int32_t device) {
  return !!bridge::attempt([&] { c10::cuda::getStreamFromExternal(stream, device).synchronize(); });
}
int aoti_torch_create_cuda_guard(int32_t device, c10::DeviceGuard** guard) {
  return !!bridge::attempt([&] { *guard = new c10::DeviceGuard(gpu(device)); });
}
int aoti_torch_cuda_guard_set_index(c10::DeviceGuard* guard, int32_t device) {
  return !!bridge::attempt([&] { guard->set_index(device); });
}
int aoti_torch_delete_cuda_guard(c10::DeviceGuard* guard) { return delete guard, 0; }
int aoti_torch_create_cuda_stream_guard(cudaStream_t stream, int32_t device, c10::StreamGuard** guard) {
  return !!bridge::attempt([&] { *guard = new c10::StreamGuard(c10::cuda::getStreamFromExternal(stream, device).stream_); });
}
int aoti_torch_delete_cuda_stream_guard(c10::StreamGuard* guard) { return delete guard, 0; }
int aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** address) {
  return !!bridge::attempt([&] { *address = the_allocator.raw_alloc(bytes); });
}
int aoti_torch_cuda_caching_allocator_raw_delete(void* address) { return the_allocator.raw_delete(address), 0; }
int torch_c10_cuda_check_msg(int32_t error, const char*, const char*, uint32_t, bool, char** text) {
  *text = error ? strdup((std::string("CUDA error: ") + bridge::text_of(error)).c_str()) : nullptr;
  return bridge::fail(bridge::kSuccess);
}
void torch_c10_cuda_free_error_msg(char* text) { free(text); }
}

#pragma GCC visibility pop
