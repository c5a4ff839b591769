#include "addresses.h"

namespace ptx {
namespace {

// An atomic on a narrow element is often a compare-and-swap of its whole word, which puts the other bytes back as
// they were. Triton does that for bfloat16, and torch's gpuAtomicAdd for small integers.
bool swaps_only_its_own(const Step& step, int lane, const Pointer& pointer, u64 address) {
  if (!step.in->has(Flag::COMPARES) || step.in->size != 4 || address % 4) return false;
  u32 own = 0;
  for (int byte = 0; byte < 4; byte++) own |= pointer.bytes_at(address + byte) ? 0xffu << 8 * byte : 0;
  return own && ~own && !((step.value(3, lane) ^ step.value(4, lane)) & ~own);
}

}  // namespace

Addresses::Addresses(const Launch& launch, Findings& findings, Room& room) : launch_(launch), findings_(findings), room_(room) {
  for (i64 number = 0; number < launch.variable_count; number++) {
    const auto [space, address, size, _] = launch.variables[number];
    if (Space(space) != Space::GLOBAL && Space(space) != Space::CONST) continue;
    regions_.push_back({.space = Space(space), .start = address, .size = size, .data = (u8*)address, .variable = number, .room = &room});
    by_start_[address] = &regions_.back();
  }
}

Region* Addresses::region_at(u64 address) {
  if (latest_ && latest_->holds(address, 1)) return latest_;
  if (auto after = by_start_.upper_bound(address); after != by_start_.begin() && (--after)->second->holds(address, 1))
    return latest_ = after->second;
  Allocation found;
  if (!launch_.find(address, &found)) return nullptr;
  regions_.push_back({.space = Space::GLOBAL, .start = found.start, .size = found.size, .data = (u8*)found.start,
                      .device = found.device, .element = Element(found.element), .room = &room_});
  if (any_write_) expect_write(regions_.back());
  return latest_ = by_start_[found.start] = &regions_.back();
}

u32 Addresses::origin_of(u64 value, i64 parameter) {
  const View* view = nullptr;
  for (const View& each : std::span(launch_.views, launch_.view_count))
    if (i64(each.parameter) == parameter) view = &each;
  // A small number is more likely an index than an address in the host's heap.
  Region* region = view || (value >> 32 && value >> 56 != kGeneric) ? region_at(value) : nullptr;
  if (!region) return 0;
  const bool may_be_an_end = value == region->start && !view;
  auto [known, is_new] = origins_.try_emplace({region, parameter, may_be_an_end}, pointers_.size());
  if (!is_new) return known->second;
  Pointer pointer{region, view, parameter, region->start, region->size, may_be_an_end};
  if (view) {
    u64 span = view->run;
    for (const auto& [stride, size] : std::span(view->axes, view->rank)) span += stride * (size - 1);
    pointer.low = view->start, pointer.span = std::min(span, region->start + region->size - view->start);
    region->element = Element(view->element);
  }
  pointers_.push_back(pointer);
  return known->second;
}

void Addresses::expect_writes(u32 origin, u64 value) {
  if (origin) expect_write(*pointers_[origin].region);
  else if (value) expect_any_write();
}

void Addresses::expect_any_write() {
  any_write_ = true;
  for (Region& region : regions_)
    if (region.space == Space::GLOBAL) expect_write(region);
}

u32 Addresses::spread(const Step& step, const Request& request, u64* addresses) {
  const i64 offset = request.offset;
  const u64* wide = step.row<u64>(request.operand);
  const u32 *narrow = step.row(request.operand), *origins = step.row(request.operand + 1);
  if (step.warp->has_doubts) findings_.confirm(step, step[request.operand], request.lanes, true);
  if (step[request.operand].width() == Width::NARROW) {
    const u64 base = request.in_window ? u64(kGeneric) << 56 : 0;
    EACH_LANE(lane) addresses[lane] = base | u32(narrow[lane] + offset);
  } else if (request.in_window) {
    EACH_LANE(lane) addresses[lane] = u64(kGeneric) << 56 | u32(wide[lane] + offset);
  } else {
    EACH_LANE(lane) addresses[lane] = wide[lane] + offset;
  }
  const u64 size = request.size;
  u64 joins = 0;
  EACH_LANE(lane) joins |= kBit[lane] & -u64(addresses[lane + 1] - addresses[lane] == size);
  const u32 origin = origins[first_of(request.lanes)];
  u32 strangers = 0;
  EACH_LANE(lane) strangers |= origins[lane] ^ origin;
  if (strangers) joins &= lanes_where([&](int lane) { return origins[lane + 1] == origins[lane]; });
  return joins << 1 & request.lanes & request.lanes << 1;
}

u32 Addresses::between_equals(const Step& step, const Request& request) {
  const int operand = request.operand;
  const u64* wide = step.row<u64>(operand);
  const u32* narrow = step.row(operand);
  const bool is_wide = step[operand].width() == Width::WIDE;
  if (is_wide ? wide[1] != wide[2] && wide[17] != wide[18] : narrow[1] != narrow[2] && narrow[17] != narrow[18]) return 0;
  const u32 as_next = is_wide ? lanes_where([&](int lane) { return wide[lane] == wide[lane + 1]; })
                              : lanes_where([&](int lane) { return narrow[lane] == narrow[lane + 1]; });
  const u32 lanes = request.lanes & ~step.warp->doubtful_lanes(step[operand]);
  u32 between = as_next & as_next << 1 & lanes & lanes << 1 & lanes >> 1;
  for (int lane : Lanes{between & ~(between << 1)}) {  // Each thread has its own local memory.
    const u64 address = step.value(operand, lane) + request.offset;
    const Region* variable = request.in_window || address >> 56 == kGeneric ? variable_at(*step.block, address) : nullptr;
    if (variable && variable->space == Space::LOCAL) return 0;
  }
  return between;
}

Pointer& Addresses::pointer_for(Block& block, u64 address, u32 origin) {
  const bool is_variable = address >> 56 == kGeneric;
  if (!is_variable && origin > kAnywhere && origin < pointers_.size()) return pointers_[origin];
  Region* region = is_variable ? variable_at(block, address) : region_at(address);
  found_.region = region;
  found_.low = !region ? 0 : is_variable ? (address & ~0xffffffffull) | region->start : region->start;
  found_.span = region ? region->size : 0;
  return found_;
}

Place Addresses::place_of(const Step& step, const Request& request, int lane, u64 address, u32 origin) {
  Pointer& pointer = pointer_for(*step.block, address, origin);
  Region* region = pointer.region;
  const u32 size = request.size, inside = std::min<u64>(pointer.bytes_at(address), size);
  const bool writes = request.kind >= Kind::WRITE;
  const bool is_narrow_swap = swaps_only_its_own(step, lane, pointer, address);
  if (address >> 56 == kGeneric) address = u32(address);
  auto doubt = [&](Cause cause) {
    Finding finding = Findings::about(cause, step, lane, request.kind, region, address, size);
    finding.parameter = pointer.parameter;
    return findings_.doubt(finding);
  };
  Place place{.lane = lane, .bytes = size, .inside = inside, .parameter = pointer.parameter};
  if (!region) return findings_.confirm(doubt(Cause::WILD_ADDRESS)), Place{.lane = lane};
  if (address & (std::bit_ceil(size) - 1)) findings_.confirm(doubt(Cause::MISALIGNED));
  if (is_narrow_swap && region->holds(address, 1)) {
    pointer.was_used = true;
    place.inside = place.bytes = std::min<u64>(size, region->start + region->size - address);
    // The loop began by reading that word.
    for (int i : {3, 4}) step.warp->doubtful[step[i].row()] &= ~(1u << lane);
  } else if (region->holds(address, size)) {
    pointer.was_used = true;
    if (inside < size) place.beyond = doubt(Cause::OUTSIDE_VIEW);
    if (writes) findings_.confirm(place.beyond);
  } else if (Region* before = pointer.may_be_an_end ? region_at(address) : nullptr;
             before && before->start + before->size == region->start && before->holds(address, size)) {
    pointer.underflow = doubt(Cause::OUTSIDE_MEMORY);
    region = before, place.inside = size;
  } else {
    place.beyond = doubt(Cause::OUTSIDE_MEMORY);
    // An aligned read that starts inside cannot fault.
    if (writes || !region->holds(address, 1)) return findings_.confirm(place.beyond), Place{.lane = lane};
    place.bytes = region->start + region->size - address;
  }
  if (!is_near(*region)) findings_.confirm(doubt(Cause::OTHER_DEVICE));
  place.region = region, place.offset = address - region->start;
  if (region->space == Space::LOCAL) place.offset += (step.warp->first_thread + lane) * region->size;
  place.data = region->data + place.offset;
  return place;
}

std::span<const u8> Addresses::peek(const Step& step, int lane, u64 address) {
  const Pointer& pointer = pointer_for(*step.block, address, 0);
  const u64 bytes = pointer.bytes_at(address);
  if (!bytes) return {};
  const Region& region = *pointer.region;
  const u64 thread = region.space == Space::LOCAL ? step.warp->first_thread + lane : 0;
  return {region.data + thread * region.size + (address - pointer.low), bytes};
}

void Addresses::finish() {
  // A pointer that never touched the allocation at its address was the end of the one before.
  for (const Pointer& pointer : pointers_)
    if (pointer.was_used) findings_.confirm(pointer.underflow);
}

}  // namespace ptx
