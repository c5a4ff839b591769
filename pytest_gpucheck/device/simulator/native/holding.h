// What streams and allocators tell holding/schedule.py while it holds work back. Call none under state_mutex.
#pragma once
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include "errors.h"

namespace simulator::holding {

inline std::atomic<bool> is_on = false;

// Whether work that this stream comes after is still to run. It alone is called under state_mutex.
bool is_behind(Stream stream);

// Those that finish work throw what that work throws.
void recorded(const void* event, Stream stream);
void waited(const void* event, Stream stream);
void finish(const void* event);
void finish(Stream stream);
void finish(Device device);

DataPtr allocate(size_t bytes);

// New memory holds anything, and what the test's first run left there would hide a stale read.
constexpr int kUnwritten = 0xFF;
constexpr size_t kMostUnwritten = 64 << 20;

}  // namespace simulator::holding
