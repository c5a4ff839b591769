// Where threads wait for each other: a warp's collectives, and a block's barriers.
// A barrier's operands are its result, number, count of threads (0 for all) and predicate.
#include "collectives.h"
#include "machine.h"

namespace ptx {

// The lanes that wait at the same instruction as the first of `among`.
Step Machine::waiting(Warp& warp, u32 among) const {
  const int pc = warp.pc[first_of(among)];
  return {block_.get(), &warp, &program_.code[pc], pc, among & lanes_where([&](int lane) { return warp.pc[lane] == pc; })};
}

void Machine::diverges(Cause cause, const Step& step, const Step* other) {
  const Party second = other ? Findings::party(*other, first_of(other->lanes), Kind::WAIT) : Party{};
  findings_.report({i64(cause), Findings::party(step, first_of(step.lanes), Kind::WAIT), second});
}

// A collective runs once all its lanes that have not exited are there. Until then, the first ones wait.
void Machine::meet() {
  Warp& warp = *step_.warp;
  const Op op = step_.in->op;
  const bool has_mask = op == Op::SHUFFLE || op == Op::VOTE || op == Op::SYNC_WARP;
  u32 missing = has_mask ? 0 : kAllLanes;
  if (has_mask) {
    const u32 *masks = step_.row(step_.in->count - 1), lanes = step_.lanes;
    u32 strangers = 0;
    EACH_LANE(lane) missing |= masks[lane] & -u32((lanes & kBit[lane]) != 0), strangers |= lanes & kBit[lane] & ~masks[lane];
    if (strangers) diverges(Cause::NOT_IN_MASK, {step_.block, &warp, step_.in, step_.pc, strangers}, nullptr);
  }
  missing &= warp.alive & ~step_.lanes;
  Step groups[32];
  groups[0] = step_;
  int count = 1;
  u32 all = step_.lanes;
  // Since Volta, lanes may meet at different instructions of one kind.
  for (u32 rest = missing & warp.at_collective; rest;) {
    const Step other = waiting(warp, rest);
    rest &= ~other.lanes;
    if (other.pc == step_.pc || (has_mask && other.in->op == op && other.in->number == step_.in->number))
      groups[count++] = other, all |= other.lanes;
  }
  if (missing & ~all) return warp.at_collective |= step_.lanes, leave_for(step_.pc);
  if (missing) {
    warp.at_collective &= ~missing;
    if (!has_mask) return leave_for(step_.pc);  // They now form one group.
    for (int lane : Lanes{missing}) warp.pc[lane]++;
    leave_for(step_.pc + 1);
  }
  switch (op) {
    case Op::SHUFFLE: return shuffle({groups, size_t(count)}, findings_);
    case Op::VOTE: return vote({groups, size_t(count)});
    case Op::SYNC_WARP:
      for (const Step& group : std::span(groups, count))
        for (u32 rest = group.lanes & all; rest; rest &= all) {  // Lanes at one instruction may pass different masks.
          const u32 together = (group.row(0)[first_of(rest)] & all) | 1u << first_of(rest);
          order_.sync(warp, together);
          all &= ~together;
        }
      return;
    case Op::ARRIVE: return arrive(step_.value(1, first_of(all)) % 16, step_.value(2, first_of(all)));
    default: throw Stop{Status::UNSUPPORTED};  // A matrix instruction in a warp that is not whole.
  }
}

// After a warp's turn. A barrier counts whole warps, and waits for no thread that has exited.
void Machine::settle(Warp& warp) {
  if (!warp.alive) {
    for (Warp& other : block_->warps)
      if (other.has_arrived) {
        const Step step = waiting(other, other.alive);
        const u32 barrier = step.value(1, first_of(step.lanes)) % 16;
        block_->arrived[barrier]--;
        arrive(barrier, step.value(2, first_of(step.lanes)));
      }
    return;
  }
  if (warp.at_barrier != warp.alive) return;
  const Step first = waiting(warp, warp.alive);
  const u32 barrier = first.value(1, first_of(first.lanes)) % 16;
  for (u32 rest = warp.alive & ~first.lanes; rest;) {
    const Step step = waiting(warp, rest);
    if (step.value(1, first_of(rest)) % 16 != barrier) return;
    rest &= ~step.lanes;
  }
  warp.has_arrived = true;
  arrive(barrier, first.value(2, first_of(first.lanes)));
}

void Machine::arrive(u32 barrier, u32 wanted) {
  int alive = 0, waiting = 0;
  for (const Warp& warp : block_->warps) alive += warp.alive != 0, waiting += warp.has_arrived;
  const int arrived = ++block_->arrived[barrier];
  if (wanted ? 32 * arrived >= int(wanted) || (arrived >= alive && waiting == alive) : arrived >= alive) open(barrier);
}

void Machine::open(u32 barrier) {
  auto each_group = [&](auto visit) {
    for (Warp& warp : block_->warps)
      for (u32 rest = warp.has_arrived ? warp.alive : 0; rest;) {
        const Step step = waiting(warp, rest);
        if (step.value(1, first_of(rest)) % 16 != barrier) break;
        rest &= ~step.lanes;
        visit(step);
      }
  };
  Step first{};
  u32 present = 0, agreeing = 0;
  each_group([&](const Step& step) {
    if (!first.in) first = step;
    // bar.sync promises that all threads are at one instruction; barrier.sync and counted barriers do not.
    // `number` tells the instruction, since inlining has copied it.
    if (step.in->number != first.in->number && step.in->has(Flag::ALIGNED) && !step.value(2, first_of(step.lanes)))
      diverges(Cause::DIFFERENT_BARRIERS, step, &first);
    present += std::popcount(step.lanes), agreeing += std::popcount(step.lanes & *step.row(3));
  });
  u32 released[32] = {};
  each_group([&](const Step& step) {
    released[step.warp->first_thread / 32] |= step.lanes;
    if (!step[0].code) return;
    // The result has the count of those that agree in its low half, and of the others in its high half.
    Row result;
    EACH_LANE(lane) result.narrow[lane] = agreeing | (present - agreeing) << 16;
    step.put(0, result.narrow);
  });
  for (Warp& warp : block_->warps)
    if (released[warp.first_thread / 32]) {
      EACH_LANE(lane) warp.pc[lane]++;
      warp.at_barrier = 0, warp.has_arrived = false;
    }
  block_->arrived[barrier] = 0;
  order_.barrier(*block_);
}

// No thread of the block can run.
void Machine::report_deadlock() {
  std::vector<Step> places;
  for (bool at_collective : {true, false})
    for (Warp& warp : block_->warps)
      for (u32 rest = at_collective ? warp.at_collective : warp.at_barrier; rest; rest &= ~places.back().lanes)
        places.push_back(waiting(warp, rest));
  step_ = places[0];
  auto other = std::ranges::find_if(places, [&](const Step& step) { return step.pc != step_.pc; });
  diverges(Cause::BARRIER_NEVER_REACHED, step_, other == places.end() ? nullptr : &*other);
  throw Stop{Status::DEADLOCKED};
}

}  // namespace ptx
