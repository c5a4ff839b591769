#include "findings.h"

#include <set>
#include <utility>

namespace ptx {

u16 Findings::doubt(const Finding& finding) {
  const std::tuple key{finding.cause, finding.access.pc, finding.other.pc};
  if (auto known = ids_.find(key); known != ids_.end()) return known->second;
  if (kFirstOther + others_.size() == kNeverWritten) return is_incomplete = true, 0;
  others_.push_back({finding});
  return ids_[key] = kFirstOther + others_.size() - 1;
}

u16 Findings::doubt_undefined(const Finding& finding) {
  if (undefined_.size() + 1 < kFirstOther) undefined_.push_back({finding});
  return undefined_.size();
}

void Findings::confirm(u16 id) {
  if (!id || is_undefined(id)) return;
  Entry& entry = others_[id - kFirstOther];
  if (!std::exchange(entry.is_confirmed, true)) confirmed_.push_back(entry.finding);
}

void Findings::confirm(const Step& step, Operand operand, u32 lanes, bool is_address) {
  for (int lane : Lanes{lanes & step.warp->doubtful_lanes(operand)}) {
    const u16 id = step.warp->doubt(operand, lane).id;
    confirm(id);
    if (!is_address || !is_undefined(id) || std::exchange(undefined_[id - 1].is_confirmed, true)) continue;
    confirmed_.push_back(entry(id).finding);
    confirmed_.back().access = party(step, lane, Kind::READ);
  }
}

// A read that races with the write that it was meant to see has only that fault.
std::vector<Finding> Findings::confirmed() const {
  std::set<i64> racing;
  for (const Finding& finding : confirmed_)
    if (finding.cause == i64(Cause::RACE)) racing.insert({finding.access.pc, finding.other.pc});
  std::vector<Finding> kept = confirmed_;
  std::erase_if(kept, [&](const Finding& one) { return one.cause == i64(Cause::UNWRITTEN_SHARED) && racing.count(one.access.pc); });
  return kept;
}

namespace {

u8 bytes_in(Width width) { return width == Width::WIDE ? 0xff : width == Width::NARROW ? 0xf : 1; }

u8 nonzero_bytes(u64 value) {
  u8 bytes = 0;
  for (int i = 0; i < 8; i++) bytes |= (u8(value >> 8 * i) != 0) << i;
  return bytes;
}

// Runs an operation that moves bits on operands in which the doubtful bytes are set.
void move_bytes(const Step& step, const Computation& computation, int moved, u32 lanes, Row& result) {
  Row marks[2] = {};
  for (int i = 0; i < moved; i++)
    for (int lane : Lanes{lanes}) {
      u64 bits = 0;
      for (int byte : Lanes{step.warp->doubt(step[1 + i], lane).bytes}) bits |= 0xffull << 8 * byte;
      if (step[1 + i].width() == Width::WIDE) marks[i].wide[lane] = bits;
      else marks[i].narrow[lane] = bits;
    }
  const u8* frame = step.warp->frame;
  const void* second = moved == 2 ? (const void*)&marks[1] : frame + computation.b;
  computation.compute(&result, &marks[0], second, frame + computation.c, computation.number);
}

Doubt doubt_of_result(const Step& step, int lane, const Row& moved) {
  Doubt in[3];
  for (int i = 1; i < step.in->count; i++) in[i - 1] = step.warp->doubt(step[i], lane);
  auto& [a, b, c] = in;
  const Flow flow = step.in->flow;
  const Width width = step[0].width();
  if (flow == Flow::kSelects && !c.id) return step.value(3, lane) ? a : b;
  if (flow == Flow::kMultiplies && ((!a.id && !step.value(1, lane)) || (!b.id && !step.value(2, lane)))) a = b = {};
  const u16 id = std::max({a.id, b.id, c.id});
  const u8 any = a.bytes | b.bytes | c.bytes, all = bytes_in(width);
  // The bytes in which an operand is sound, and decides the result alone.
  auto deciding = [&](int i, Doubt doubt) -> u8 {
    const u64 value = step.value(i, lane), ones = width == Width::PREDICATE ? 1 : ~0ull;
    return ~doubt.bytes & ~nonzero_bytes(flow == Flow::kAnds ? value : value ^ ones);
  };
  switch (flow) {
    case Flow::kCarries:
    case Flow::kMultiplies: return {id, u8((any | -any) & all)};
    case Flow::kBytewise: return {id, any};
    case Flow::kAnds:
    case Flow::kOrs: return {id, u8(any & ~deciding(1, a) & ~deciding(2, b))};
    case Flow::kMovesOne:
    case Flow::kMovesTwo:
      if (c.id || (flow == Flow::kMovesOne && b.id)) return {id, all};
      return {id, nonzero_bytes(value_in(&moved, width, lane))};
    default: return {id, all};
  }
}

}  // namespace

void follow_doubts(const Step& step, const Computation& computation) {
  u32 lanes = 0;
  for (int i = 1; i < step.in->count; i++) lanes |= step.warp->doubtful[step[i].row()] & step.lanes;
  if (!lanes) return step.drop_doubts(0);
  Row moved;
  const Flow flow = step.in->flow;
  if (flow >= Flow::kMovesOne) move_bytes(step, computation, flow == Flow::kMovesOne ? 1 : 2, lanes, moved);
  Doubt results[32];
  for (int lane : Lanes{lanes}) results[lane] = doubt_of_result(step, lane, moved);
  step.drop_doubts(0);
  for (int lane : Lanes{lanes}) step.warp->set_doubt(step[0], lane, results[lane]);
}

}  // namespace ptx
