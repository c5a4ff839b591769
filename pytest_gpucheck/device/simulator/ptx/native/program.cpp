#include "program.h"

#include <string_view>

namespace ptx {
namespace {

const Operation* operation_named(std::string_view name) {
  for (auto table : {integer_operations(), float_operations(), conversions()})
    for (const Operation& operation : table)
      if (name == operation.name) return &operation;
  return nullptr;
}

}  // namespace

// The first name is empty. An instruction with a name that no operation has is unknown.
extern "C" [[gnu::visibility("default")]] Program* ptx_load(const Encoded* code, i64 length, const Operand* operands,
                                                            const char* const* names, i64 name_count,
                                                            const Initial* initials, i64 initial_count, i64 frame_bytes) {
  std::vector<const Operation*> named;
  for (i64 i = 0; i < name_count; i++) named.push_back(operation_named(names[i]));
  auto* program = new Program{std::vector<Instruction>(length), std::vector<Computation>(length),
                              {operands, operands + code[length - 1].first + code[length - 1].count},
                              {initials, initials + initial_count}, u64(frame_bytes)};
  for (i64 pc = length - 1; pc >= 0; pc--) {
    const Encoded& from = code[pc];
    const Operation* operation = named[from.name];
    const Instruction& in = program->code[pc] = {
        from.name && !operation ? Op::UNKNOWN : Op(from.op), operation ? operation->flow : Flow::kMixes,
        u8(from.outputs), u8(from.count), u8(from.size), u32(from.flags), {u32(from.guard)}, from.number,
        program->operands.data() + from.first};
    if (!operation) continue;
    auto offset = [&](int i) { return i < in.count ? in.operands[i].offset() : 0; };
    const bool is_straight = in.op == Op::COMPUTE && !in.guard.code && !in.has(Flag::ROUNDED);
    program->computations[pc] = {operation->compute, offset(0), offset(1), offset(2), offset(3), u32(in.number),
                                 is_straight ? 1 + program->computations[pc + 1].straight : 0};
  }
  return program;
}

extern "C" [[gnu::visibility("default")]] void ptx_unload(Program* program) { delete program; }

}  // namespace ptx
