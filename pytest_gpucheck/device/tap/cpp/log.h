// The rows that Python drains, and the tables that their numbers point into.
#pragma once
#include <c10/core/Stream.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace gpucheck {

// Kind and Row are those of events.py, which describes them.
enum Kind : int32_t {
  NOTHING = -1,
  READ, READ_SOME, WRITE, WRITE_SOME,
  ALLOCATE, FREE, KEEP_FOR,
  RECORD, WAIT, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE, FORGET_EVENT,
};

struct Row {
  int32_t kind, layout;
  int64_t start;
  int32_t stream, site;
  int64_t subject, tick;
  int32_t op, arguments, origin, thread;
};

constexpr int HOST = 0;  // In the place of a stream.

inline std::atomic<bool> running{false}, logging{false};
inline thread_local int hidden_depth = 0;
inline bool observing() { return logging.load(std::memory_order_relaxed) && !hidden_depth; }

int64_t next_tick();
void append(const Row& row);  // Under the lock.
void log_ordering(Kind kind, int stream, int64_t subject, int site);
void note_fault(const char* what);

int stream_id(int device, uintptr_t handle);
int stream_id(c10::Stream stream);
int current_stream(int device);
int current_device();
void name_stream(int stream);
void unname_stream(int stream);  // Torch has taken it from the pool for itself.

// `text` is the name, then each argument's name, with a line break between.
int operator_id(const std::string& text);

// Callbacks must not throw into the program under test.
template <class Action>
void guarded(Action&& action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    note_fault(error.what());
  }
}

}  // namespace gpucheck
