#include "collectives.h"

namespace ptx {
namespace {

// One operand of all the lanes, whichever instruction each is at.
struct Gathered {
  Row values;
  u32 lanes = 0, doubtful = 0;

  Gathered(Meeting meeting, int operand) {
    for (const Step& step : meeting) {
      if (!lanes) memcpy(&values, step.row(operand), step[operand].width() == Width::WIDE ? 256 : 128);
      else blend(&values, step.row(operand), step[operand].width(), step.lanes);
      lanes |= step.lanes, doubtful |= step.lanes & step.warp->doubtful_lanes(step[operand]);
    }
  }
};

std::array<Doubt, 32> doubts_of(Meeting meeting, int operand) {
  std::array<Doubt, 32> doubts;
  for (const Step& step : meeting)
    for (int lane : Lanes{step.lanes}) doubts[lane] = step.warp->doubt(step[operand], lane);
  return doubts;
}

template <Exchange kMode>
u32 find_sources(const u32* wanted, const u32* limits, i32* sources) {
  return lanes_where([&](int lane) {
    const i32 b = wanted[lane] & 31, segment = limits[lane] >> 8 & 31;
    const i32 limit = (lane & segment) | (limits[lane] & 31 & ~segment);
    const i32 from = kMode == Exchange::UP     ? lane - b
                     : kMode == Exchange::DOWN ? lane + b
                     : kMode == Exchange::BFLY ? lane ^ b
                                               : (lane & segment) | (b & ~segment);
    const bool in_range = kMode == Exchange::UP ? from >= limit : from <= limit;
    sources[lane] = in_range ? from : lane;
    return in_range;
  });
}

void permute(u32* to, const u32* values, const i32* sources) {
#if defined(__AVX512F__) && !defined(__clang__)
  using Half = i32 __attribute__((vector_size(64)));
  for (int i = 0; i < 2; i++) ((Half*)to)[i] = __builtin_shuffle(((const Half*)values)[0], ((const Half*)values)[1], ((const Half*)sources)[i]);
#else
  EACH_LANE(lane) to[lane] = values[sources[lane]];
#endif
}

}  // namespace

void shuffle(Meeting meeting, Findings& findings) {
  const Gathered source(meeting, 2);
  std::array<Doubt, 32> doubts;
  if (source.doubtful) doubts = doubts_of(meeting, 2);
  for (const Step& step : meeting) {
    alignas(64) i32 sources[32];
    const Exchange mode = Exchange(step.in->number);
    const auto find = mode == Exchange::UP     ? find_sources<Exchange::UP>
                      : mode == Exchange::DOWN ? find_sources<Exchange::DOWN>
                      : mode == Exchange::BFLY ? find_sources<Exchange::BFLY>
                                               : find_sources<Exchange::IDX>;
    const u32 in_range = find(step.row(3), step.row(4), sources), *masks = step.row(5), present = source.lanes;
    const u32 absent = step.lanes & lanes_where([&](int lane) { return !((present & masks[lane]) >> sources[lane] & 1); });
    Row result;
    permute(result.narrow, source.values.narrow, sources);
    step.put(0, result.narrow), step.put_predicate(1, in_range);
    for (int lane : Lanes{source.doubtful ? step.lanes & ~absent : 0}) step.warp->set_doubt(step[0], lane, doubts[sources[lane]]);
    for (int lane : Lanes{absent}) {
      const Finding finding{i64(Cause::ABSENT_LANE), Findings::party(step, lane, Kind::WAIT), Findings::party(step, sources[lane], Kind::WAIT)};
      step.warp->set_doubt(step[0], lane, {findings.doubt(finding), 0xf});
    }
  }
}

void vote(Meeting meeting) {
  const Gathered source(meeting, 2);
  const auto doubts = doubts_of(meeting, 2);
  for (const Step& step : meeting) {
    const Exchange mode = Exchange(step.in->number);
    const Width width = step[2].width();
    auto value = [&](int lane) { return value_in(&source.values, width, lane); };
    Row results = {};
    u32 agreed = 0, answers = 0, members_of[32], previous = 0;
    u64 result = 0;
    bool all_equal = false;
    for (int lane : Lanes{step.lanes}) {
      const u32 members = members_of[lane] = (source.lanes & step.row(3)[lane]) | 1u << lane;
      if (members != previous || mode == Exchange::MATCH_ANY) {
        u32 set = 0, equal = 0, folded = value(lane);
        for (int other : Lanes{members}) {
          const u32 next = value(other);
          set |= u32(next != 0) << other, equal |= u32(value(other) == value(lane)) << other;
          if (other != lane) switch (mode) {
              case Exchange::ADD: folded += next; break;
              case Exchange::AND: folded &= next; break;
              case Exchange::OR: folded |= next; break;
              case Exchange::XOR: folded ^= next; break;
              case Exchange::MIN_U32: folded = std::min(folded, next); break;
              case Exchange::MAX_U32: folded = std::max(folded, next); break;
              case Exchange::MIN_S32: folded = std::min<i32>(folded, next); break;
              case Exchange::MAX_S32: folded = std::max<i32>(folded, next); break;
              default: break;
            }
        }
        all_equal = equal == members, previous = members;
        switch (mode) {
          case Exchange::BALLOT:
          case Exchange::ANY: result = set; break;
          case Exchange::ALL: result = set == members; break;
          case Exchange::UNI: result = all_equal; break;
          case Exchange::MATCH_ANY: result = equal; break;
          case Exchange::MATCH_ALL: result = all_equal ? members : 0; break;
          default: result = folded;
        }
      }
      results.narrow[lane] = result, answers |= u32(result != 0) << lane, agreed |= u32(all_equal) << lane;
    }
    step[0].width() == Width::PREDICATE ? step.put_predicate(0, answers) : step.put(0, results.narrow);
    step.put_predicate(1, agreed);
    // A vote's doubtful bits are often masked out afterwards, so only a reduction passes doubts on.
    for (int lane : Lanes{mode >= Exchange::ADD ? step.lanes : 0})
      if (const u32 doubtful = members_of[lane] & source.doubtful) step.warp->set_doubt(step[0], lane, {doubts[first_of(doubtful)].id, 0xf});
  }
}

}  // namespace ptx
