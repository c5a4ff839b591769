// The two interfaces through which torch's C++ reaches CUDA without the dispatcher.
#pragma once
#include <ATen/detail/CUDAHooksInterface.h>

#include "generator.h"
#include "memory.h"
#include "pinned.h"

namespace simulator {

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device device) const override { current_device = gpu(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return Device(kCUDA, std::exchange(current_device, gpu(device.index()).index()));
  }

  DeviceCapability getDeviceCapability(Device) const override { return {}; }  // Every type.

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, gpu(device.index())); }
  Stream getNewStream(Device device, int priority) const override {
    return stream_from_pool(gpu(device.index()), priority);
  }
  Stream getStreamFromGlobalPool(Device device, bool urgent) const override {
    return getNewStream(device, urgent ? -kPriorities : 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  void* getStreamNativeHandle(const Stream stream) const override { return (void*)stream.id(); }
  bool queryStream(const Stream& stream) const override { return streams.query(stream); }
  void synchronizeStream(const Stream& stream) const override { streams.synchronize(stream); }
  void synchronizeDevice(DeviceIndex index) const override { streams.synchronize(gpu(index)); }
  void recordDataPtrOnStream(const DataPtr& pointer, const Stream& stream) const override {
    device_memory.recordStream(pointer, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    if (!*event) *event = streams.create_event(stream.device_index());
    streams.record(*(Event*)*event, stream);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) streams.wait(*(Event*)event, stream);
  }
  bool queryEvent(void* event) const override { return !event || streams.query(*(Event*)event); }
  void synchronizeEvent(void* event) const override {
    if (event) streams.synchronize(*(Event*)event);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (event) streams.destroy((Event*)event);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return (((Event*)end)->done_at - ((Event*)start)->done_at) * 1000;
  }

  // Not marked `override`, since older versions of torch lack them.
  virtual bool isStreamCapturing(const Stream& stream) const { return streams.capture_of(stream) != nullptr; }
  virtual uint64_t getStreamCaptureId(const Stream& stream) const {
    auto capture = streams.capture_of(stream);
    return capture ? capture->id : 0;
  }
  virtual void waitStream(const Stream& waiter, const Stream& source) const {
    void* event = nullptr;
    record(&event, source, source.device_index(), EventFlag::PYTORCH_DEFAULT);
    block(event, waiter);
    destroyEvent(event, source.device_index());
  }
};

// It can have no data members: only its vtable pointer is installed.
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex index) const override { return has_context[gpu(index).index()]; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex current_device() const override { return gpu().index(); }
  DeviceIndex getCurrentDevice() const override { return gpu().index(); }
  void deviceSynchronize(DeviceIndex index) const override { streams.synchronize(gpu(index)); }
  Device getDeviceFromPtr(void* address) const override {
    std::lock_guard lock(state_mutex);
    Segment* segment = device_memory.segment_at(address);
    return segment ? segment->stream.device() : gpu();
  }
  bool isPinnedPtr(const void* address) const override { return pinned_memory.contains(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  std::string showConfig() const override { return "  - CUDA is simulated by pytest-gpucheck\n"; }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[gpu(index).index()];
  }
  // The first one of a device is its default: that is how Python gets hold of those.
  at::Generator getNewGenerator(DeviceIndex index) const override {
    auto made = at::make_generator<Generator>(Device(kCUDA, index));
    if (index >= 0 && !getDefaultGenerator(index).defined()) default_generators[index] = made;
    return made;
  }

  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  int64_t cuFFTGetPlanCacheMaxSize(DeviceIndex) const override { return 0; }
  int64_t cuFFTGetPlanCacheSize(DeviceIndex) const override { return 0; }
  void cuFFTSetPlanCacheMaxSize(DeviceIndex, int64_t) const override {}
  void cuFFTClearPlanCache(DeviceIndex) const override {}
};

inline void install_backend() {
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  // Torch builds its hooks object during import and has no setter, so change the object's class.
  static_assert(sizeof(Hooks) == sizeof(void*));
  memcpy((void*)&at::detail::getCUDAHooks(), (void*)new Hooks, sizeof(void*));
  SetAllocator(kCUDA, &device_memory, UINT8_MAX);
  at::setHostAllocator(kCUDA, &pinned_memory, UINT8_MAX);
  auto unlock = [] { forever<Gaps>().mutex.unlock(), state_mutex.unlock(); };
  pthread_atfork([] { state_mutex.lock(), forever<Gaps>().mutex.lock(); }, unlock, unlock);
}

}  // namespace simulator
