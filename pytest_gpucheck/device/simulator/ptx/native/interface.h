// What Python hands to the machine. interface.py mirrors these structures, and generates the enums.
#pragma once
#include <cstdint>

namespace ptx {
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;
}  // namespace ptx

#include "enums.h"

namespace ptx {

// A register's place in a warp's frame, with its Width in the low bits. The first register is always zero.
struct Operand {
  u32 code = 0;

  u32 offset() const { return code & ~3u; }
  u32 row() const { return code / kRowBytes; }
  Width width() const { return Width(code & 3); }
};

struct Encoded {
  i64 op, name, guard, flags;
  i64 number;  // An address's offset, a branch's target, or what the operation makes of it.
  i64 size;    // Of one element in memory.
  i64 first, outputs, count;  // Its operands in the pool, outputs first.
};

// What a register holds before any instruction runs. No instruction writes such a register.
struct Initial {
  i64 operand, source;
  u64 value;  // The constant, the parameter's offset, the variable's number or the special register.
  i64 size;   // Of a parameter.
};

// Shared, local and parameter variables lie far apart, each in a window of its own, so an address names its
// variable even after an overrun. Their generic addresses have kGeneric in the top byte.
struct Variable {
  i64 space;
  u64 address, size;
  i64 is_reserved;  // For NVIDIA's libraries, which manage it.
};

struct Allocation {
  u64 start, size;
  i64 device;  // -1 if every device can reach it.
  i64 element;
};

// A Triton argument's elements: a dense run of bytes, repeated along axes with falling strides.
struct View {
  u64 parameter, start, run;
  i64 element, rank;
  struct {
    u64 stride, size;
  } axes[kMostAxes];
};

// Which bytes of global memory are undefined. A mask has a byte for each byte.
struct Shadow {
  u8* (*open)(u64 start, u64 bytes, bool create);
  void (*stored)(u64 start, u64 bytes, u64 loaded_from, const char* kernel);
  void (*define)(u64 start, u64 bytes);
};

struct Launch {
  const u8* parameters;
  const Variable* variables;
  const View* views;
  const i64* written_parameters;  // The offsets of those that stores may go through. Null if any may.
  bool (*find)(u64 address, Allocation* allocation);
  const Shadow* shadow;  // Or null.
  const char* title;
  i64 variable_count, view_count, written_count;
  i64 grid[3], block[3], shared_bytes, device, is_triton, finds_races, budget, free_room;
};

}  // namespace ptx
