// cudart's devices, streams and events.
#include <unordered_map>
#include <unordered_set>

#include "bridge.h"

namespace bridge {
namespace {

constexpr int64_t kPerThreadStream = 2, kFirstOwnHandle = int64_t(1) << 40;
constexpr unsigned kNonBlocking = 1;

struct StreamFacts {
  c10::DeviceIndex device;
  bool is_blocking = false;
  int priority = 0;
};
auto& known_streams = *new std::unordered_map<int64_t, StreamFacts>;

// The simulator makes an event when it is first recorded, so a handle is a place for one.
auto& own_events = *new std::unordered_set<void*>;

// A handle that Python passed in is the simulator's event itself.
void*& event_in(void*& handle) {
  std::lock_guard lock(tables_mutex);
  return own_events.contains(handle) ? *static_cast<void**>(handle) : handle;
}

StreamFacts facts_of(cudaStream_t handle) {
  c10::DeviceIndex current = gpu().index();
  std::lock_guard lock(tables_mutex);
  auto found = known_streams.find(int64_t(handle));
  return found == known_streams.end() ? StreamFacts{current} : found->second;
}

void record(void*& event, c10::Stream stream) {
  constexpr c10::EventFlag timed{1};  // Its name differs between the versions of torch.
  backend().record(&event, stream, stream.device_index(), timed);
}

void fence(c10::Stream first, c10::Stream then) {
  void* event = nullptr;
  attempt([&] { record(event, first), backend().block(event, then); });
  backend().destroyEvent(event, first.device_index());
}

template <class Question>
int poll(Question&& is_done) {
  bool done = false;
  int error = attempt([&] { done = is_done(); });
  return error ? error : done ? kSuccess : kNotReady;
}

}  // namespace

c10::Stream stream_of(cudaStream_t handle) {
  int64_t id = int64_t(handle) <= kPerThreadStream ? 0 : int64_t(handle);
  return c10::Stream(c10::Stream::UNSAFE, gpu(facts_of(handle).device), id);
}

cudaStream_t handle_of(c10::Stream stream) {
  std::lock_guard lock(tables_mutex);
  if (stream.id()) known_streams.try_emplace(stream.id(), StreamFacts{stream.device_index()});
  return cudaStream_t(stream.id());
}

// A blocking stream takes turns with the default stream. Torch's work there does not pass through us, so
// the default stream waits at once: that can hide a race, and never invents one.
OnStream::OnStream(cudaStream_t handle)
    : device_(gpu()),
      stream_(stream_of(handle)),
      previous_(backend().exchangeStream(stream_)),
      is_blocking_(facts_of(handle).is_blocking) {
  backend().uncheckedSetDevice(stream_.device());
  if (is_blocking_) fence(stream_of(nullptr), stream_);
}

OnStream::~OnStream() {
  if (is_blocking_) fence(stream_, stream_of(nullptr));
  backend().exchangeStream(previous_);
  backend().uncheckedSetDevice(device_);
}

CUDART cudaGetDeviceCount(int* count) { return *count = backend().deviceCount(), kSuccess; }
CUDART cudaGetDevice(int* device) { return attempt([&] { *device = gpu().index(); }); }
CUDART cudaSetDevice(int device) {
  if (device < 0 || device >= backend().deviceCount()) return fail(101);
  return backend().setDevice(gpu(device)), kSuccess;
}
CUDART cudaDeviceSynchronize() { return attempt([] { backend().synchronizeDevice(gpu().index()); }); }
ALSO_NAMED(cudaThreadSynchronize, cudaDeviceSynchronize)
CUDART cudaDeviceCanAccessPeer(int* can, int device, int peer) { return *can = device != peer, kSuccess; }
CUDART cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return kSuccess;
}

CUDART cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  static int64_t next_handle = kFirstOwnHandle;
  StreamFacts facts{gpu().index(), !(flags & kNonBlocking), priority};
  std::lock_guard lock(tables_mutex);
  known_streams[next_handle += 16] = facts;
  return *stream = cudaStream_t(next_handle), kSuccess;
}
CUDART cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
CUDART cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
CUDART cudaStreamDestroy(cudaStream_t stream) {
  std::lock_guard lock(tables_mutex);
  return known_streams.erase(int64_t(stream)), kSuccess;
}
CUDART cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  if (int64_t(stream) < kFirstOwnHandle) return ask_on(stream, "stream_priority", priority);
  return *priority = facts_of(stream).priority, kSuccess;
}
CUDART cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return *flags = stream_of(stream).id() && !facts_of(stream).is_blocking, kSuccess;
}
CUDART cudaStreamGetDevice(cudaStream_t stream, int* device) { return *device = facts_of(stream).device, kSuccess; }
CUDART cudaStreamSynchronize(cudaStream_t stream) {
  OnStream selected(stream);
  return attempt([&] { backend().synchronizeStream(stream_of(stream)); });
}
CUDART cudaStreamQuery(cudaStream_t stream) { return poll([&] { return backend().queryStream(stream_of(stream)); }); }
CUDART cudaStreamWaitEvent(cudaStream_t stream, void* event, unsigned) {
  OnStream selected(stream);
  return attempt([&] { backend().block(event_in(event), stream_of(stream)); });
}
CUDART cudaStreamIsCapturing(cudaStream_t stream, int* status) { return ask_on(stream, "capture_status", status); }
CUDART cudaThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  return std::swap(current, *mode), kSuccess;
}
PER_THREAD_TOO(cudaStreamGetPriority)
PER_THREAD_TOO(cudaStreamGetFlags)
PER_THREAD_TOO(cudaStreamGetDevice)
PER_THREAD_TOO(cudaStreamSynchronize)
PER_THREAD_TOO(cudaStreamQuery)
PER_THREAD_TOO(cudaStreamWaitEvent)
PER_THREAD_TOO(cudaStreamIsCapturing)

CUDART cudaEventCreate(void** event) {
  std::lock_guard lock(tables_mutex);
  return own_events.insert(*event = new void*(nullptr)), kSuccess;
}
ALSO_NAMED(cudaEventCreateWithFlags, cudaEventCreate)
CUDART cudaEventDestroy(void* event) {
  {
    std::lock_guard lock(tables_mutex);
    if (!own_events.erase(event)) return fail(kInvalidHandle);
  }
  backend().destroyEvent(*static_cast<void**>(event), -1);
  return delete static_cast<void**>(event), kSuccess;
}
CUDART cudaEventRecord(void* event, cudaStream_t stream) {
  if (!event) return fail(kInvalidHandle);
  OnStream selected(stream);
  return attempt([&] { record(event_in(event), stream_of(stream)); });
}
CUDART cudaEventRecordWithFlags(void* event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
PER_THREAD_TOO(cudaEventRecord)
PER_THREAD_TOO(cudaEventRecordWithFlags)
CUDART cudaEventQuery(void* event) { return poll([&] { return backend().queryEvent(event_in(event)); }); }
CUDART cudaEventSynchronize(void* event) { return attempt([&] { backend().synchronizeEvent(event_in(event)); }); }
CUDART cudaEventElapsedTime(float* milliseconds, void* start, void* end) {
  if (!event_in(start) || !event_in(end)) return fail(kInvalidHandle);
  return attempt([&] { *milliseconds = backend().elapsedTime(event_in(start), event_in(end), gpu().index()); });
}
ALSO_NAMED(cudaEventElapsedTime_v2, cudaEventElapsedTime)

}  // namespace bridge
