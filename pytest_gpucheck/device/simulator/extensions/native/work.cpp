// cudart's kernels and memory. The code that nvcc generates registers each kernel here, and Python does the rest.
#include <unordered_map>
#include <vector>

#include "bridge.h"

namespace bridge {
namespace {

struct dim3 {
  unsigned x, y, z;
};
struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
struct LaunchAttribute {
  int kind;
  alignas(8) unsigned value[16];
};
struct ExtendedConfiguration : Configuration {
  LaunchAttribute* attributes;
  unsigned count;
};
enum { kCooperative = 2, kClusterDimension = 4, kProgrammaticEvent = 7, kCompletionEvent = 12 };

// A kernel or a variable, by the address that stands for it on the host.
struct Symbol {
  const void* fatbin = nullptr;
  const char* name = nullptr;
};
auto& symbols = *new std::unordered_map<const void*, Symbol>;
auto& managed_variables = *new std::unordered_multimap<const void*, void**>;
thread_local std::vector<Configuration> configurations;

void add_symbol(const void* address, Symbol symbol) {
  std::lock_guard lock(tables_mutex);
  symbols[address] = symbol;
}

template <class... Arguments>
int ask_about(const void* address, int if_unknown, const char* name, Arguments... arguments) {
  Symbol symbol;
  {
    std::lock_guard lock(tables_mutex);
    if (auto found = symbols.find(address); found != symbols.end()) symbol = found->second;
  }
  return symbol.name ? ask(name, symbol.fatbin, symbol.name, arguments...) : fail(if_unknown);
}
constexpr int kInvalidSymbol = 13, kInvalidFunction = 98, kTooManyBlocks = 720, kMultiProcessorCount = 16;

template <class Action>
int at_symbol(const void* symbol, size_t offset, size_t bytes, Action&& action) {
  char* start = nullptr;
  size_t size = 0;
  if (int error = ask_about(symbol, kInvalidSymbol, "find_variable", &start, &size)) return error;
  return offset > size || bytes > size - offset ? fail(kInvalidValue) : action(start + offset);
}

int copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, int kind,
         cudaStream_t stream, bool waits) {
  return ask_on(stream, "copy", to, to_pitch, from, from_pitch, width, height, kind, waits);
}

}  // namespace

extern "C" {

// The handle of a fatbin is its address.
EXPORT void* __cudaRegisterFatBinary(void** wrapper) { return wrapper[1]; }
EXPORT void __cudaRegisterFatBinaryEnd(void*) {}
EXPORT void __cudaUnregisterFatBinary(void*) {}
EXPORT void __cudaRegisterFunction(void* fatbin, const void* stub, char*, const char* name) {
  add_symbol(stub, {fatbin, name});
}
ALSO_NAMED(__cudaRegisterVar, __cudaRegisterFunction)
EXPORT void __cudaRegisterManagedVar(void* fatbin, void** pointer, char*, const char* name) {
  add_symbol(pointer, {fatbin, name});
  std::lock_guard lock(tables_mutex);
  managed_variables.emplace(fatbin, pointer);
}
// Called before the host first uses a __managed__ variable.
EXPORT char __cudaInitModule(void* fatbin) {
  std::unique_lock lock(tables_mutex);
  auto [first, last] = managed_variables.equal_range(fatbin);
  std::vector<std::pair<const void*, void**>> found(first, last);
  lock.unlock();
  for (auto [_, pointer] : found) ask_about(pointer, kInvalidSymbol, "find_managed_variable", pointer);
  return 1;
}
}

CUDART __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return configurations.push_back({grid, block, shared, stream}), kSuccess;
}
CUDART __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  if (configurations.empty()) return fail(kInvalidValue);
  Configuration last = configurations.back();
  *grid = last.grid, *block = last.block, *shared = last.shared, *stream = last.stream;
  return configurations.pop_back(), kSuccess;
}
CUDART __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, kSuccess; }
ALSO_NAMED(cudaGetKernel, __cudaGetKernel)
CUDART cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  if (stream_of(stream).device() != gpu()) return fail(kInvalidHandle);
  OnStream selected(stream);
  return ask_about(stub, kInvalidFunction, "launch_kernel", arguments, shared, grid.x, grid.y, grid.z, block.x, block.y,
                   block.z);
}
PER_THREAD_TOO(cudaLaunchKernel)
ALSO_NAMED(__cudaLaunchKernel, cudaLaunchKernel)
ALSO_NAMED(__cudaLaunchKernel_ptsz, cudaLaunchKernel)
// Its blocks may wait for each other, so a GPU refuses more of them than it can hold at once.
CUDART cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  int each = 0, processors = 0, threads = block.x * block.y * block.z;
  if (int error = ask_about(stub, kInvalidFunction, "occupancy", &each, threads, shared)) return error;
  if (int error = ask("device_attribute", &processors, kMultiProcessorCount, gpu().index())) return error;
  if (uint64_t(grid.x) * grid.y * grid.z > uint64_t(each) * processors) return fail(kTooManyBlocks);
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}
PER_THREAD_TOO(cudaLaunchCooperativeKernel)
CUDART cudaLaunchKernelExC(const ExtendedConfiguration* how, const void* stub, void** arguments) {
  auto* launch = cudaLaunchKernel;
  for (unsigned i = 0; i < how->count; i++) {
    auto& [kind, value] = how->attributes[i];
    if (kind == kCooperative && value[0]) launch = cudaLaunchCooperativeKernel;
    if (kind == kClusterDimension && value[0] * value[1] * value[2] > 1) return ask("missing", "a launch of clusters");
    if (kind == kProgrammaticEvent || kind == kCompletionEvent) return ask("missing", "a launch that records an event");
  }
  return launch(stub, how->grid, how->block, arguments, how->shared, how->stream);
}
PER_THREAD_TOO(cudaLaunchKernelExC)

CUDART cudaFuncGetAttributes(void* to, const void* stub) { return ask_about(stub, kInvalidFunction, "describe_kernel", to); }
CUDART cudaFuncSetAttribute(const void* stub, int attribute, int value) {
  return ask_about(stub, kInvalidFunction, "set_kernel_attribute", attribute, value);
}
CUDART cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* stub, int threads, size_t shared) {
  return ask_about(stub, kInvalidFunction, "occupancy", blocks, threads, shared);
}
ALSO_NAMED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor)

// These change only how fast a GPU runs, the size of its buffers, or what a profiler records.
CUDART cudaFuncSetCacheConfig() { return kSuccess; }
ALSO_NAMED(cudaFuncSetSharedMemConfig, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaDeviceSetCacheConfig, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaDeviceSetSharedMemConfig, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaDeviceSetLimit, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaSetDeviceFlags, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaMemAdvise, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaMemPrefetchAsync, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaProfilerStart, cudaFuncSetCacheConfig)
ALSO_NAMED(cudaProfilerStop, cudaFuncSetCacheConfig)

CUDART cudaGetDeviceProperties(void* to, int device) { return ask("describe_device", to, device, 13); }
CUDART cudaGetDeviceProperties_v2(void* to, int device) { return ask("describe_device", to, device, 12); }
CUDART cudaDeviceGetAttribute(int* to, int attribute, int device) { return ask("device_attribute", to, attribute, device); }
CUDART cudaRuntimeGetVersion(int* version) { return ask("runtime_version", version); }
ALSO_NAMED(cudaDriverGetVersion, cudaRuntimeGetVersion)

CUDART cudaMalloc(void** address, size_t bytes) { return ask("allocate", address, bytes); }
CUDART cudaMallocPitch(void** address, size_t* pitch, size_t width, size_t height) {
  return *pitch = (width + 511) / 512 * 512, cudaMalloc(address, *pitch * height);
}
CUDART cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) { return ask_on(stream, "allocate", address, bytes); }
CUDART cudaMallocHost(void** address, size_t bytes) { return ask("allocate_pinned", address, bytes); }
ALSO_NAMED(cudaHostAlloc, cudaMallocHost)
CUDART cudaMallocManaged(void** address, size_t bytes) { return ask("allocate_managed", address, bytes); }
CUDART cudaFree(void* address) { return ask("free", address, true); }
ALSO_NAMED(cudaFreeHost, cudaFree)
CUDART cudaFreeAsync(void* address, cudaStream_t stream) { return ask_on(stream, "free", address, false); }
PER_THREAD_TOO(cudaMallocAsync)
PER_THREAD_TOO(cudaFreeAsync)
CUDART cudaHostRegister(void* address, size_t bytes) { return ask("pin", address, bytes); }
CUDART cudaHostUnregister(void* address) { return ask("unpin", address); }
CUDART cudaHostGetDevicePointer(void** to, void* address) { return ask("map_pinned", to, address); }
CUDART cudaPointerGetAttributes(void* to, const void* address) { return ask("describe_pointer", to, address); }
CUDART cudaMemGetInfo(size_t* free, size_t* total) { return ask("memory_info", free, total); }

CUDART cudaMemset2DAsync(void* to, size_t pitch, int byte, size_t width, size_t height, cudaStream_t stream) {
  return ask_on(stream, "fill", to, pitch, byte, width, height);
}
CUDART cudaMemset2D(void* to, size_t pitch, int byte, size_t width, size_t height) {
  return cudaMemset2DAsync(to, pitch, byte, width, height, nullptr);
}
CUDART cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, byte, bytes, 1, stream);
}
CUDART cudaMemset(void* to, int byte, size_t bytes) { return cudaMemsetAsync(to, byte, bytes, nullptr); }
CUDART cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                         int kind, cudaStream_t stream) {
  return copy(to, to_pitch, from, from_pitch, width, height, kind, stream, false);
}
CUDART cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, int kind) {
  return copy(to, to_pitch, from, from_pitch, width, height, kind, nullptr, true);
}
CUDART cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, cudaStream_t stream) {
  return copy(to, bytes, from, bytes, bytes, 1, kind, stream, false);
}
CUDART cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
  return copy(to, bytes, from, bytes, bytes, 1, kind, nullptr, true);
}
constexpr int kDeviceToDevice = 3;
CUDART cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, kDeviceToDevice, stream);
}
CUDART cudaMemcpyPeer(void* to, int, const void* from, int, size_t bytes) { return cudaMemcpy(to, from, bytes, kDeviceToDevice); }

CUDART cudaGetSymbolAddress(void** address, const void* symbol) {
  return at_symbol(symbol, 0, 0, [&](char* start) { return *address = start, 0; });
}
CUDART cudaGetSymbolSize(size_t* size, const void* symbol) {
  void* start;
  return ask_about(symbol, kInvalidSymbol, "find_variable", &start, size);
}
CUDART cudaMemcpyToSymbolAsync(const void* symbol, const void* from, size_t bytes, size_t offset, int kind, cudaStream_t stream) {
  return at_symbol(symbol, offset, bytes, [&](char* to) { return cudaMemcpyAsync(to, from, bytes, kind, stream); });
}
CUDART cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset, int kind) {
  return at_symbol(symbol, offset, bytes, [&](char* to) { return cudaMemcpy(to, from, bytes, kind); });
}
CUDART cudaMemcpyFromSymbolAsync(void* to, const void* symbol, size_t bytes, size_t offset, int kind, cudaStream_t stream) {
  return at_symbol(symbol, offset, bytes, [&](char* from) { return cudaMemcpyAsync(to, from, bytes, kind, stream); });
}
CUDART cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset, int kind) {
  return at_symbol(symbol, offset, bytes, [&](char* from) { return cudaMemcpy(to, from, bytes, kind); });
}
PER_THREAD_TOO(cudaMemset)
PER_THREAD_TOO(cudaMemsetAsync)
PER_THREAD_TOO(cudaMemset2D)
PER_THREAD_TOO(cudaMemset2DAsync)
PER_THREAD_TOO(cudaMemcpy)
PER_THREAD_TOO(cudaMemcpyAsync)
PER_THREAD_TOO(cudaMemcpy2D)
PER_THREAD_TOO(cudaMemcpy2DAsync)
PER_THREAD_TOO(cudaMemcpyToSymbol)
PER_THREAD_TOO(cudaMemcpyToSymbolAsync)
PER_THREAD_TOO(cudaMemcpyFromSymbol)
PER_THREAD_TOO(cudaMemcpyFromSymbolAsync)

}  // namespace bridge
