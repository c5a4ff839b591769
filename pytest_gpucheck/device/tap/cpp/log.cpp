#include "log.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <deque>
#include <map>
#include <set>
#include <thread>
#include <unordered_map>
#include <vector>

#include "layouts.h"
#include "lock.h"
#include "sites.h"

namespace gpucheck {
namespace {

constexpr size_t BATCH = 1 << 15;

struct StreamInfo {
  int64_t device, handle, site, created;
};

auto& rows = *new std::vector<Row>;
auto& taken = *new std::vector<Row>;
auto& stream_ids = *new std::map<std::pair<int, uintptr_t>, int>;
auto& streams = *new std::vector<StreamInfo>{{-1, 0, 0, 0}};  // The first is the host.
auto& operator_ids = *new std::unordered_map<std::string, int>{{"", 0}};
auto& operators = *new std::deque<std::string>(1);
auto& blind_spots = *new std::set<int>;
auto& fault = *new std::string;
std::atomic<int64_t> ticks{0};
std::atomic<bool> draining{false};
void (*drain)() = nullptr;

const c10::impl::DeviceGuardImplInterface* cuda() { return c10::impl::getDeviceGuardImpl(c10::kCUDA); }

void after_fork_in_child() {
  running = logging = draining = false;
  rows.clear();
  tables_mutex.unlock();
}

}  // namespace

void follow_forks() {
  [[maybe_unused]] static const int once =
      pthread_atfork([] { tables_mutex.lock(); }, [] { tables_mutex.unlock(); }, after_fork_in_child);
}

int64_t next_tick() { return ++ticks; }

void append(const Row& row) {
  if (!logging) return;
  rows.push_back(row);
  if ((rows.size() < BATCH && !layouts_need_sweep()) || draining.exchange(true)) return;
  // On a thread of its own, so that no Python code runs inside the user's operator.
  std::thread([callback = drain] {
    callback();
    draining = false;
  }).detach();
}

void log_ordering(Kind kind, int stream, int64_t subject, int site) {
  int thread = current_thread();
  Lock lock;
  append({.kind = kind, .stream = stream, .site = site, .subject = subject, .tick = next_tick(), .thread = thread});
}

const std::vector<Row>& waiting_rows() { return rows; }

void log_blind_spot(const char* reason) {
  int op = operator_id(reason);
  Lock lock;
  if (blind_spots.insert(op).second) append({.kind = BLIND_SPOT, .tick = next_tick(), .op = op});
}

void note_fault(const char* what) {
  Lock lock;
  if (fault.empty()) fault = what;
}

int stream_id(int device, uintptr_t handle) {
  Lock lock;
  auto [entry, added] = stream_ids.try_emplace({device, handle}, streams.size());
  if (added) streams.push_back({device, int64_t(handle), 0, 0});
  return entry->second;
}

int stream_id(c10::Stream stream) {
  thread_local struct {
    c10::StreamId stream;
    int device, id;
  } last{0, -1, 0};
  int device = stream.device_index();
  if (last.stream != stream.id() || last.device != device)
    last = {stream.id(), device, stream_id(device, uintptr_t(cuda()->getStreamNativeHandle(stream)))};
  return last.id;
}

int current_stream(int device) { return stream_id(cuda()->getStream({c10::kCUDA, c10::DeviceIndex(device)})); }

int current_device() { return cuda()->getDevice().index(); }

void name_stream(int stream) {
  int site = current_site();
  Lock lock;
  streams[stream].site = site;
  streams[stream].created = next_tick();
}

void unname_stream(int stream) {
  Lock lock;
  streams[stream].site = streams[stream].created = 0;
}

int operator_id(const std::string& text) {
  Lock lock;
  auto [entry, added] = operator_ids.try_emplace(text, operators.size());
  if (added) operators.push_back(text);
  return entry->second;
}

extern "C" {

void tap_start_log(void (*on_full)()) {
  Lock lock;
  rows.clear();
  blind_spots.clear();
  drain = on_full;
  logging = true;
}

void tap_stop_log() {
  {
    Lock lock;
    logging = false;
  }
  while (draining) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

// The rows stay valid until the next call.
int64_t tap_take(const Row** first) {
  Lock lock;
  taken.clear();
  taken.swap(rows);
  *first = taken.data();
  return taken.size() * sizeof(Row);
}

const char* tap_take_fault() {
  static std::string last;
  Lock lock;
  last = std::exchange(fault, "");
  return last.c_str();
}

void tap_hide(int change) { hidden_depth += change; }

bool tap_is_hidden() { return hidden_depth; }

int64_t tap_next_tick() { return next_tick(); }

void tap_log(int kind, int stream, int64_t subject) {
  if (observing()) guarded([&] { log_ordering(Kind(kind), stream, subject, current_site()); });
}

int tap_stream_id(int device, uintptr_t handle) { return stream_id(device, handle); }

void tap_name_stream(int stream) { name_stream(stream); }

int tap_stream_count() {
  Lock lock;
  return streams.size();
}

void tap_read_stream(int stream, StreamInfo* out) {
  Lock lock;
  *out = streams[stream];
}

int tap_operator_id(const char* text) { return operator_id(text); }

const char* tap_read_operator(int op) {
  Lock lock;
  return operators[op].c_str();
}
}

}  // namespace gpucheck
