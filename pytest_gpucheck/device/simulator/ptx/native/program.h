// A kernel's instructions, ready to run.
#pragma once
#include <vector>

#include "operations.h"

namespace ptx {

struct Instruction {
  Op op;
  Flow flow;
  u8 outputs, count, size;
  u32 flags;
  Operand guard;  // None if its code is 0.
  i64 number;
  const Operand* operands;  // Outputs first.

  bool has(Flag flag) const { return flags & u32(flag); }
};

// The little that the innermost loop needs of an instruction.
struct Computation {
  Compute compute;
  u32 to, a, b, c, number;
  u32 straight;  // How many instructions from here on are computations with no guard or special rounding.

  void run(u8* frame, void* result) const { compute(result, frame + a, frame + b, frame + c, number); }
};

struct Program {
  std::vector<Instruction> code;
  std::vector<Computation> computations;  // One for each instruction.
  std::vector<Operand> operands;
  std::vector<Initial> initials;
  u64 frame_bytes;
};

}  // namespace ptx
