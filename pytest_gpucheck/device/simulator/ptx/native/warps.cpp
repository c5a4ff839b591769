// A warp's turn.
#include <cfenv>
#include <climits>
#include <utility>

#include "machine.h"
#include "matrices.h"
#include "printing.h"

namespace ptx {
namespace {

constexpr int kTurn = 1 << 17;  // Steps.
constexpr int kCostOfPolling = 64, kCostOfPrinting = 1024;

}  // namespace

// False if it has polled, and seen nothing new.
bool Machine::run_turn(Warp& warp) {
  const Instruction* code = program_.code.data();
  const Computation* computations = program_.computations.data();
  u8* frame = warp.frame;
  u32 resting = 0;  // Lanes that spin, perhaps on others of this warp.
  int steps = 0;
  bool pauses = false;
  step_.block = block_.get(), step_.warp = &warp;
  for (u32 candidates; steps < kTurn && !pauses && (candidates = warp.ready() & ~resting);) {
    int pc = INT_MAX, rejoin = INT_MAX;
    EACH_LANE(lane) pc = std::min(pc, warp.pc[lane] | (candidates & kBit[lane] ? 0 : INT_MAX));
    const u32 group = candidates & lanes_where([&](int lane) { return warp.pc[lane] == pc; });
    if (const u32 others = candidates & ~group)
      EACH_LANE(lane) rejoin = std::min(rejoin, warp.pc[lane] | (others & kBit[lane] ? 0 : INT_MAX));
    const bool is_whole = group == warp.alive;
    for (left_ = 0; !left_ && pc < rejoin && steps < kTurn; steps++) {
      if (const u32 count = computations[pc].straight; count && is_whole && !warp.has_doubts) {
        for (const Computation& each : std::span(computations + pc, count)) each.run(frame, frame + each.to);
        pc += count, steps += count;
      }
      // Every warp of a Triton program loads a scalar for itself, and must do so before an atomic changes it.
      if (code[pc].op == Op::ATOMIC && launch_.is_triton && !resting && (pauses = warp.has_paused = !warp.has_paused)) [[unlikely]] break;
      step_.in = code + pc, step_.pc = pc++;
      step_.lanes = step_.in->guard.code ? guarded(group) : group;
      if (step_.in->op == Op::BRANCH && step_.lanes == group) pc = step_.in->number;
      else if (step_.lanes) execute();
      if (transfers_.polled_in_vain) [[unlikely]] {
        transfers_.polled_in_vain = false;
        resting |= group, steps += kCostOfPolling;
        break;
      }
    }
    const u32 staying = group & ~left_;
    EACH_LANE(lane) warp.pc[lane] = staying & kBit[lane] ? pc : warp.pc[lane];
  }
  steps_ += steps + std::exchange(transfers_.runs, 0);
  return !resting;
}

inline u32 Machine::guarded(u32 group) {
  const Instruction& in = *step_.in;
  // In Triton, libdevice branches on values that a mask drops later, so only the guard of a write counts.
  if (step_.warp->has_doubts && (!launch_.is_triton || in.op == Op::STORE || in.op == Op::ATOMIC))
    findings_.confirm(step_, in.guard, group, false);
  const u32 set = *(const u32*)(step_.warp->frame + in.guard.offset());
  return group & (in.has(Flag::NEGATED) ? ~set : set);
}

void Machine::leave_for(int pc) {
  const u32 lanes = left_ = step_.lanes;
  i32* pcs = step_.warp->pc;
  EACH_LANE(lane) pcs[lane] = lanes & kBit[lane] ? pc : pcs[lane];
}

inline void Machine::compute() {
  const Step& step = step_;
  const Computation& computation = program_.computations[step.pc];
  if (step.warp->has_doubts) follow_doubts(step, computation);
  const bool is_rounded = step.in->has(Flag::ROUNDED);
  if (const auto rounding = Rounding(step.in->number); is_rounded)
    std::fesetround(rounding == Rounding::ZERO ? FE_TOWARDZERO : rounding == Rounding::DOWN ? FE_DOWNWARD : FE_UPWARD);
  Row result;
  computation.run(step.warp->frame, step.is_whole() ? step.row<void>(0) : &result);
  if (is_rounded) std::fesetround(FE_TONEAREST);
  if (!step.is_whole()) blend(step.row<void>(0), &result, step[0].width(), step.lanes);
}

void Machine::execute() {
  const Step& step = step_;
  Warp& warp = *step.warp;
  Row result;
  switch (step.in->op) {
    case Op::COMPUTE: return compute();
    case Op::LOAD: return transfers_.load(step);
    case Op::STORE: return transfers_.store(step);
    case Op::ATOMIC: return transfers_.atomic(step, program_.computations[step.pc]);
    case Op::COPY: return transfers_.copy(step);
    case Op::WAIT_FOR_COPIES: return order_.wait_for_copies(step);
    case Op::FENCE: return order_.fence(*block_);
    case Op::BRANCH: return leave_for(step.in->number);
    case Op::BARRIER: warp.at_barrier |= step.lanes; return leave_for(step.pc);
    case Op::EXIT:
      warp.alive &= ~step.lanes, warp.at_collective = 0;  // Those at a collective may have waited for these.
      return leave_for(0);
    case Op::COMMIT_COPIES:
      EACH_LANE(lane) warp.groups[lane] += (step.lanes & kBit[lane]) != 0;
      return;
    case Op::ACTIVE_MASK:
      EACH_LANE(lane) result.narrow[lane] = step.lanes;
      return step.put(0, result.narrow);
    case Op::CLOCK:
      steps_ += kCostOfPolling;
      EACH_LANE(lane) result.wide[lane] = steps_ * kCostOfPolling;  // So a kernel that sleeps by it soon wakes.
      return step.put(0, result.wide);
    case Op::LOCATE:
      for (int lane : Lanes{step.lanes}) result.narrow[lane] = addresses_.origin_of(step.value(1, lane));
      return step.put(0, result.narrow);
    case Op::PRINT: steps_ += kCostOfPrinting; return print(step, addresses_, output);
    case Op::ASSERT: assertion = failed_assertion(step, addresses_); throw Stop{Status::ASSERTED};
    case Op::TRAP: throw Stop{Status::TRAPPED};
    case Op::UNKNOWN: throw Stop{Status::UNSUPPORTED};
    case Op::MULTIPLY:
      if (step.lanes == kAllLanes) return multiply_matrices(step);
      return meet();
    case Op::LOAD_MATRICES:
      if (step.lanes == kAllLanes) return transfers_.load_matrices(step);
      return meet();
    case Op::SHUFFLE: case Op::VOTE: case Op::SYNC_WARP: case Op::ARRIVE: return meet();
  }
}

}  // namespace ptx
