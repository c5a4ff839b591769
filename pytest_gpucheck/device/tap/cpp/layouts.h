// A layout tells which bytes an access covers, counted from its first. Rows name it by a number.
#pragma once
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace gpucheck {

// Device, dtype, item size and rank, then each size and byte stride. If the access is to a part of that tensor:
// the number of steps, each step's count and byte stride, then each run's start and end. See Part in events.py.
using Layout = c10::SmallVector<int64_t, 12>;
constexpr size_t LAYOUT_DEVICE = 0, LAYOUT_ITEM = 2, LAYOUT_RANK = 3, LAYOUT_SIZES = 4;

// From the first byte to the end of the last.
int64_t span_of(const Layout& layout);
// It can miss a byte where dimensions overlap, and in a part whose runs repeat.
bool has_byte(const Layout& layout, int64_t offset);

// Both under the lock. A number is never given to another layout.
int layout_id(const Layout& layout);
bool layouts_need_sweep();

// False for a large one, once those in use take too much memory.
bool has_room_for(const Layout& layout);

}  // namespace gpucheck
