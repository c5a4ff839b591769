// A finding is confirmed at once, or travels with a value as a doubt until that value matters.
#pragma once
#include <map>
#include <tuple>

#include "threads.h"

namespace ptx {

struct Party {
  i64 pc = -1, kind = 0, block = 0, thread = 0;
};

// Python gets these numbers in this order.
struct Finding {
  i64 cause;
  Party access, other = {};
  i64 variable = -1, start = 0, size = 0, device = -1;  // The region, if `start` is not 0.
  i64 address = 0, bytes = 0, parameter = -1;
};

class Findings {
 public:
  bool is_incomplete = false;  // Something was too large to follow.

  static Party party(const Step& step, int lane, Kind kind) {
    return {step.pc, i64(kind), step.block->number, step.warp->first_thread + lane};
  }

  static Finding about(Cause cause, const Step& step, int lane, Kind kind, const Region* region, u64 address, u64 bytes) {
    Finding finding{.cause = i64(cause), .access = party(step, lane, kind), .address = i64(address), .bytes = i64(bytes)};
    if (region) {
      finding.variable = region->variable, finding.device = region->device;
      finding.start = region->start, finding.size = region->size;
    }
    return finding;
  }

  // The first finding of a cause at its instructions stands for all.
  u16 doubt(const Finding& finding);
  // Where two doubts meet, the higher id goes on. So these, which are seldom findings, have the lowest.
  u16 doubt_undefined(const Finding& finding);
  static bool is_undefined(u16 id) { return id && id < kFirstOther; }
  u64 address_of(u16 id) const { return entry(id).finding.address; }

  void confirm(u16 id);
  void report(const Finding& finding) { confirm(doubt(finding)); }
  // The values of these lanes decide something. That an undefined one does matters only for an address.
  void confirm(const Step& step, Operand operand, u32 lanes, bool is_address);

  std::vector<Finding> confirmed() const;

 private:
  static constexpr u16 kFirstOther = 4096;
  struct Entry {
    Finding finding;
    bool is_confirmed = false;
  };
  const Entry& entry(u16 id) const { return is_undefined(id) ? undefined_[id - 1] : others_[id - kFirstOther]; }

  std::vector<Entry> undefined_, others_;
  std::map<std::tuple<i64, i64, i64>, u16> ids_;
  std::vector<Finding> confirmed_;
};

// Before a computation, while its operands are still there.
void follow_doubts(const Step& step, const Computation& computation);

}  // namespace ptx
