// Turns the addresses of a warp into host memory, and judges their bounds on the way.
#pragma once
#include "findings.h"

namespace ptx {

// Where a pointer came from: a parameter, a variable or a load. An origin register holds its number.
struct Pointer {
  Region* region = nullptr;
  const View* view = nullptr;
  i64 parameter = -1;
  u64 low = 0, span = 0;  // The addresses that it may reach, but for the gaps of a view.
  bool may_be_an_end = false, was_used = false;
  u16 underflow = 0;

  // How many bytes from `address` on are its own.
  u64 bytes_at(u64 address) const {
    u64 offset = address - low;
    if (offset >= span) return 0;
    if (!view || !view->rank) return span - offset;
    for (const auto& [stride, size] : std::span(view->axes, view->rank)) offset -= std::min(offset / stride, size - 1) * stride;
    return offset < view->run ? std::min(view->run - offset, low + span - address) : 0;
  }
};

// What a run of lanes with consecutive addresses reaches.
struct Place {
  Region* region = nullptr;
  u8* data = nullptr;
  u64 offset = 0;
  int lane = 0;
  u32 bytes = 0;   // Fewer than were asked for, where a single lane's access leaves its region.
  u32 inside = 0;  // Fewer again, where it leaves its view.
  u16 beyond = 0;  // The doubt about the bytes that are not inside.
  i64 parameter = -1;
};

struct Request {
  int operand;  // The address. The next operand is its origin.
  i64 offset;
  bool in_window;
  u32 lanes, size;  // Each lane's size.
  Kind kind;
};

class Addresses {
 public:
  Addresses(const Launch& launch, Findings& findings, Room& room);

  // The origin of a value that may be a pointer.
  u32 origin_of(u64 value, i64 parameter = -1);
  // Of the parameters that stores may go through. The rest of memory needs no history.
  void expect_writes(u32 origin, u64 value);
  void expect_any_write();
  void expect_write(Region& region) { region.may_be_written = true, region.finds_races = launch_.finds_races; }

  static Region* variable_at(Block& block, u32 address) {
    const u32 number = address / kWindow - 1;
    return number < block.variables.size() && block.variables[number].start ? &block.variables[number] : nullptr;
  }

  // Calls `visit` with each Place, in the order of lanes. Its region is null where the access is dropped.
  template <class Visit>
  [[gnu::always_inline]] int each_place(const Step& step, const Request& request, Visit visit) {
    alignas(64) u64 addresses[33];
    addresses[32] = 0;
    const u32* origins = step.row(request.operand + 1);
    const u32 joins = spread(step, request, addresses), size = request.size;
    Pointer* pointer = nullptr;
    int runs = 0;
    u32 known = 0;
    for (u32 left = request.lanes; left; runs++) {
      const int lane = first_of(left);
      const u64 address = addresses[lane];
      if (origins[lane] != known || known <= kAnywhere || address >> 56 == kGeneric)
        pointer = &pointer_for(*step.block, address, known = origins[lane]);
      Region* region = pointer->region;
      const bool is_local = region && region->space == Space::LOCAL;
      const u32 count = is_local ? 1 : 1 + std::countr_one(joins >> lane >> 1), bytes = count * size;
      left &= ~low_bits(lane + count);
      if (pointer == &found_) known = 0;
      if (!(address & (size - 1)) && pointer->bytes_at(address) >= bytes && !is_local && is_near(*region)) [[likely]] {
        pointer->was_used = true;
        const u64 offset = pointer == &found_ ? address - pointer->low : address - region->start;
        visit(Place{region, region->data + offset, offset, lane, bytes, bytes, 0, pointer->parameter});
      } else {
        for (u32 one = lane; one < lane + count; one++) visit(place_of(step, request, one, addresses[one], origins[one]));
      }
    }
    return runs;
  }

  // The lanes whose neighbours on both sides take part, and reach the same bytes as they do.
  u32 between_equals(const Step& step, const Request& request);

  // With every judgement, for one lane.
  Place place_of(const Step& step, const Request& request, int lane, u64 address, u32 origin);

  // For what reads on a kernel's behalf, and judges nothing: the bytes from `address` to its region's end.
  std::span<const u8> peek(const Step& step, int lane, u64 address);

  std::deque<Region>& regions() { return regions_; }
  void finish();

 private:
  // Fills in the generic addresses, and returns the lanes that continue the one before.
  u32 spread(const Step& step, const Request& request, u64* addresses);
  Pointer& pointer_for(Block& block, u64 address, u32 origin);
  Region* region_at(u64 address);
  bool is_near(const Region& region) const { return region.device < 0 || region.device == launch_.device; }

  const Launch& launch_;
  Findings& findings_;
  Room& room_;
  bool any_write_ = false;
  std::deque<Region> regions_;
  std::map<u64, Region*> by_start_;
  Region* latest_ = nullptr;
  std::vector<Pointer> pointers_{kAnywhere + 1};
  std::map<std::tuple<Region*, i64, bool>, u32> origins_;
  Pointer found_;  // For an address whose origin is unknown, or a variable's.
};

}  // namespace ptx
