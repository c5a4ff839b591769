#include "transfers.h"

#include <utility>

#include "matrices.h"

namespace ptx {
namespace {

constexpr i64 kRoomPerByte = 3;
constexpr u8 kDefined = 0xff, kCarried = 1;  // In a mask of undefined bytes.

template <class F>
[[gnu::always_inline]] inline void with_power_of_two(u32 number, F run) {
  switch (number) {
    case 1: return run(std::integral_constant<int, 1>());
    case 2: return run(std::integral_constant<int, 2>());
    case 4: return run(std::integral_constant<int, 4>());
    default: return run(std::integral_constant<int, 8>());
  }
}

template <int kSize>
using InMemory = std::conditional_t<kSize == 8, u64, std::conditional_t<kSize == 4, u32, std::conditional_t<kSize == 2, u16, u8>>>;
template <int kSize>
using InRegister = std::conditional_t<kSize == 8, u64, u32>;

// Each lane has kCount elements in a row on the stage, and each of them has a register.
template <int kSize, int kCount, bool kToRegisters>
[[gnu::noinline]] void transpose(u8* stage, void* const* registers) {
  if constexpr (kSize * kCount <= 32) {
    auto* elements = (InMemory<kSize>*)stage;
    InRegister<kSize>* rows[kCount];
    for (int i = 0; i < kCount; i++) rows[i] = (InRegister<kSize>*)registers[i];
    EACH_LANE(lane) {
#pragma GCC unroll 8
      for (int i = 0; i < kCount; i++) {
        if constexpr (kToRegisters) rows[i][lane] = elements[lane * kCount + i];
        else elements[lane * kCount + i] = rows[i][lane];
      }
    }
  }
}

template <bool kToRegisters>
void transpose(u32 size, u32 count, u8* stage, void* const* registers) {
  with_power_of_two(size, [&](auto size) {
    with_power_of_two(count, [&](auto count) { transpose<size(), count(), kToRegisters>(stage, registers); });
  });
}

template <class Move>
[[gnu::always_inline]] inline void each_lane_of_size(u32 lanes, u32 size, Move move) {
  auto all = [&](auto bytes) {
    if (lanes != kAllLanes) {
      for (int lane : Lanes{lanes}) move(lane, bytes);
      return;
    }
#pragma GCC unroll 8
    for (int lane = 0; lane < 32; lane++) move(lane, bytes);
  };
  if (size == 16) all(std::integral_constant<int, 16>());
  else if (size <= 8) with_power_of_two(size, all);
  else all(size);
}

[[gnu::always_inline]] inline void copy_bytes(u8* to, const u8* from, u32 bytes) {
  switch (bytes) {  // A copy of a known size is a few instructions.
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 16: memcpy(to, from, 16); break;
    case 64: memcpy(to, from, 64); break;
    case 128: memcpy(to, from, 128); break;
    case 256: memcpy(to, from, 256); break;
    default: memcpy(to, from, bytes);
  }
}

template <class Bits>
u32 non_finite_in(const u8* data, u32 bytes, Bits infinity) {
  constexpr Bits kMagnitude = Bits(-1) >> 1;
  const auto* values = (const Bits*)data;
  const u32 count = bytes / sizeof(Bits);
  Bits highest = 0;
  for (u32 i = 0; i < count; i++) highest = std::max<Bits>(highest, values[i] & kMagnitude);
  if (highest < infinity) [[likely]] return 0;
  u32 kinds = 0;
  for (u32 i = 0; i < count; i++) {
    if ((values[i] & kMagnitude) > infinity) kinds |= u32(NonFinite::NOT_A_NUMBER);
    else if ((values[i] & kMagnitude) == infinity) kinds |= u32(values[i] == infinity ? NonFinite::PLUS_INF : NonFinite::MINUS_INF);
  }
  return kinds;
}

u32 non_finite_in(const u8* data, u32 bytes, Element element) {
  switch (element) {
    case Element::FLOAT16: return non_finite_in<u16>(data, bytes, 0x7c00);
    case Element::BFLOAT16: return non_finite_in<u16>(data, bytes, 0x7f80);
    case Element::FLOAT32: return non_finite_in<u32>(data, bytes, 0x7f800000);
    case Element::FLOAT64: return non_finite_in<u64>(data, bytes, 0x7ffull << 52);
    default: return 0;
  }
}

}  // namespace

template <class Visit>
[[gnu::always_inline]] inline void Transfers::each_place(const Step& step, const Request& request, Visit visit) {
  runs += addresses_.each_place(step, request, visit);
  if (room_.bytes > room_allowed_) [[unlikely]] make_room();
}

// Dense accesses never get as far as packing, which takes time.
void Transfers::make_room() {
  i64 touched = 0;
  for (const Region& region : addresses_.regions()) touched += std::max({region.read.size(), region.written.size(), region.updated.size()});
  auto allowed = [&] { return launch_.free_room + std::max(kRoomPerByte * touched, room_when_packed_); };
  if (room_.bytes > allowed()) {
    for (Region& region : addresses_.regions()) region.history.pack(), region.read.pack(), region.written.pack(), region.updated.pack();
    order_.pack();
    room_when_packed_ = room_.bytes;
  }
  room_allowed_ = allowed();
}

// The variable that all lanes stay within, if there is nothing else to judge or to note about it.
Region* Transfers::plain_variable(const Step& step, const Request& request, u32* offsets) {
  if (!request.in_window || step.warp->doubtful_lanes(step[request.operand])) return nullptr;
  const u32 shift = request.offset, size = request.size;
  Region* region = Addresses::variable_at(*step.block, step.value(request.operand, first_of(request.lanes)) + shift);
  if (!region || region->finds_races || !region->doubts.empty() || region->size < size) return nullptr;
  const u32 base = shift - region->start, last = region->size - size, lanes = request.lanes;
  const u32* narrow = step.row(request.operand);
  const u64* wide = step.row<u64>(request.operand);
  if (step[request.operand].width() == Width::WIDE) EACH_LANE(lane) offsets[lane] = wide[lane] + base;
  else EACH_LANE(lane) offsets[lane] = narrow[lane] + base;
  if (lanes & lanes_where([&](int lane) { return (offsets[lane] > last) | ((offsets[lane] & (size - 1)) != 0); })) return nullptr;
  if (const u32 each = region->size, first = step.warp->first_thread; region->space == Space::LOCAL)
    EACH_LANE(lane) offsets[lane] += (first + lane) * each;
  return region;
}

void Transfers::stage_doubts() {
  if (!std::exchange(has_doubts_, true)) std::fill_n(doubts_, kStage, 0);
}

Doubt Transfers::staged_doubt(u32 at, u32 size) const {
  Doubt doubt;
  for (u32 i = 0; i < size; i++) doubt = {std::max(doubt.id, doubts_[at + i]), u8(doubt.bytes | (doubts_[at + i] != 0) << i)};
  return doubt;
}

// Until a storage has a mask, only its sets of bytes say what the launch has defined.
void Transfers::open_mask(Region& region, bool create) {
  region.asked_for_mask = true;
  if (!launch_.shadow || region.variable >= 0 || region.device < 0) return;
  if (!(region.mask = launch_.shadow->open(region.start, region.size, create))) return;
  region.written.each_run([&](u64 start, u64 end) { std::fill(region.mask + start, region.mask + end, kDefined); });
}

[[gnu::noinline]] void Transfers::read_doubts(const Step& step, const Request& request, const Place& place, u32 at) {
  Region& region = *place.region;
  auto finding = [&](Cause cause, u32 byte) {
    const u64 start = region.start + place.offset + (cause == Cause::UNDEFINED_GLOBAL ? byte : byte - byte % request.size);
    return Findings::about(cause, step, place.lane + byte / request.size, request.kind, &region, start, request.size);
  };
  u16 unwritten = 0;
  for (u32 byte = 0; byte < place.bytes; byte++) {
    u16 doubt = region.doubts.empty() ? 0 : region.doubts[place.offset + byte];
    if (doubt == kNeverWritten) doubt = unwritten = unwritten ? unwritten : findings_.doubt(finding(Cause::UNWRITTEN_SHARED, byte));
    if (region.mask && region.mask[place.offset + byte] != kDefined) {
      if (!region.undefined) region.undefined = findings_.doubt_undefined(finding(Cause::UNDEFINED_GLOBAL, byte));
      doubt = region.undefined;
    }
    if (doubt) stage_doubts(), doubts_[at + byte] = doubt;
  }
}

// The other half of each word is put back as it was, and the swap checks what the loop's first load got.
[[gnu::noinline]] void Transfers::note_changed_halves(const Step& step, const Request& request, const Place& place) {
  for (u32 word = 0; step.in->op == Op::ATOMIC && word < place.bytes; word += 4) {
    const int lane = place.lane + word / 4;
    const u32 changed = step.value(3, lane) ^ step.value(4, lane), from = changed & 0xffff ? 0 : 2, to = changed >> 16 ? 4 : 2;
    Place half = place;
    half.lane = lane, half.offset += word + from, half.bytes = to - from;
    if (changed) order_.note(step, half, 4, request.kind, nullptr, nullptr);
  }
}

// To byte `at` of the stage.
[[gnu::always_inline]] inline void Transfers::read(const Step& step, const Request& request, const Place& place, u32 at) {
  if (place.bytes < request.size) [[unlikely]] memset(stage_ + at, 0, request.size);
  if (!place.region) [[unlikely]] return;
  Region& region = *place.region;
  copy_bytes(stage_ + at, place.data, place.bytes);
  u32 suspect = 0;
  if (region.space == Space::GLOBAL) {
    (request.kind < Kind::ATOMIC ? region.read : region.updated).add(place.offset, place.bytes);
    if (region.may_be_written && !(region.non_finite_written & u32(NonFinite::NOT_A_NUMBER)))
      region.non_finite_read |= non_finite_in(place.data, place.bytes, region.element) & ~region.non_finite_written;
    if (!region.asked_for_mask) open_mask(region, false);
    if (const u8* mask = region.mask)
      for (u32 byte = 0; byte < place.bytes; byte++) suspect |= u8(~mask[place.offset + byte]);
  } else if (!region.doubts.empty()) {
    const u16* doubts = region.doubts.data() + place.offset;
    for (u32 byte = 0; byte < place.bytes; byte++) suspect |= doubts[byte];
  }
  if (suspect) read_doubts(step, request, place, at);
  if (region.finds_races && step.in->has(Flag::WIDENED)) [[unlikely]] {
    note_changed_halves(step, request, place);
  } else if (u16 races[kStage]; region.finds_races && order_.note(step, place, request.size, request.kind, nullptr, races)) {
    stage_doubts();
    for (u32 byte = 0; byte < place.bytes; byte++) doubts_[at + byte] = races[byte] ? races[byte] : doubts_[at + byte];
  }
  if (place.beyond) [[unlikely]] stage_doubts(), std::fill(doubts_ + at + place.inside, doubts_ + at + request.size, place.beyond);
}

void Transfers::read(const Step& step, const Request& request) {
  alignas(64) u32 offsets[32];
  if (const Region* variable = plain_variable(step, request, offsets)) {
    const u8* data = variable->data;
    return each_lane_of_size(request.lanes, request.size, [&](int lane, auto size) { memcpy(stage_ + lane * size, data + offsets[lane], size); });
  }
  // Of three or more lanes in a row that read one address, the first and last stand for those between.
  Request judged = request;
  const u32 between = addresses_.between_equals(step, request), size = request.size;
  judged.lanes &= ~between;
  each_place(step, judged, [&](const Place& place) { read(step, judged, place, place.lane * size); });
  each_lane_of_size(between, size, [&](int lane, auto bytes) {
    const int last = lane + std::countr_one(between >> lane);
    memcpy(stage_ + lane * bytes, stage_ + last * bytes, bytes);
    if (has_doubts_) std::copy_n(doubts_ + last * bytes, int(bytes), doubts_ + lane * bytes);
  });
}

// A doubtful value matters once it reaches global memory. An undefined one leaves its bytes undefined.
[[gnu::noinline]] void Transfers::write_doubts(const Place& place, u32 at) {
  Region& region = *place.region;
  for (u32 byte = 0; byte < place.bytes; byte++) {
    const u16 doubt = doubts_[at + byte];
    if (!doubt) continue;
    if (region.space != Space::GLOBAL) {
      region.doubts.resize(region.own_data.size());
      region.doubts[place.offset + byte] = doubt;
    } else if (Findings::is_undefined(doubt)) {
      if (!region.mask) open_mask(region, true);
      if (region.mask) region.mask[place.offset + byte] = kCarried, region.carries = doubt;
    } else {
      findings_.confirm(doubt);
    }
  }
}

// An atomic has been judged and noted as it read.
[[gnu::always_inline]] inline void Transfers::write(const Step& step, const Request& request, const Place& place) {
  if (!place.region) [[unlikely]] return;
  Region& region = *place.region;
  const u32 at = place.lane * request.size;
  if (region.space == Space::CONST || region.space == Space::PARAM) [[unlikely]] throw Stop{Status::UNSUPPORTED};
  const bool is_update = step.in->op == Op::ATOMIC;
  if (region.space == Space::GLOBAL) {
    if (!region.may_be_written) [[unlikely]] addresses_.expect_write(region);
    if (!is_update) (request.kind == Kind::WRITE ? region.written : region.updated).add(place.offset, place.bytes);
    if (request.kind != Kind::WRITE && !region.asked_for_mask) open_mask(region, false);
    if (region.mask) memset(region.mask + place.offset, kDefined, place.bytes);
    if (!has_doubts_ || !staged_doubt(at, std::min(request.size, 8u)).id)
      region.non_finite_written |= non_finite_in(stage_ + at, place.bytes, region.element);
  } else if (!region.doubts.empty()) {
    std::fill_n(region.doubts.data() + place.offset, place.bytes, 0);
  }
  if (region.finds_races && !is_update) order_.note(step, place, request.size, request.kind, stage_ + at, nullptr);
  copy_bytes(place.data, stage_ + at, place.bytes);
  if (has_doubts_) write_doubts(place, at);
}

void Transfers::write(const Step& step, const Request& request) {
  alignas(64) u32 offsets[32];
  if (Region* variable = has_doubts_ ? nullptr : plain_variable(step, request, offsets); variable && variable->space != Space::PARAM) {
    u8* data = variable->data;
    return each_lane_of_size(request.lanes, request.size, [&](int lane, auto size) { memcpy(data + offsets[lane], stage_ + lane * size, size); });
  }
  order_.begin_store();
  each_place(step, request, [&](const Place& place) { write(step, request, place); });
}

// Seeing the same as last time, the warp may be spinning.
void Transfers::poll(const Step& step, int address, u32 size) {
  const int lane = first_of(step.lanes);
  u64 seen = 0;
  memcpy(&seen, stage_ + lane * size, std::min(size, 8u));
  seen = (seen * 0x9e3779b97f4a7c15 + step.value(address, lane)) * 0x9e3779b97f4a7c15 + step.pc + 1;
  polled_in_vain = std::exchange(step.warp->polls[step.pc % 8], seen) == seen;
}

void Transfers::load(const Step& step) {
  const u32 count = step.in->outputs, size = step.in->size;
  const bool is_volatile = step.in->has(Flag::VOLATILE);
  has_doubts_ = false;
  if (is_volatile) order_.acquire(*step.block);
  read(step, {int(count), step.in->number, step.in->has(Flag::IN_WINDOW), step.lanes, count * size, is_volatile ? Kind::VOLATILE_READ : Kind::READ});
  if (is_volatile) poll(step, count, count * size);
  Row partial[8];
  void* registers[8] = {};
  for (u32 i = 0; i < count; i++) registers[i] = step.is_whole() ? step.row<void>(i) : &partial[i];
  transpose<true>(size, count, stage_, registers);
  for (u32 i = 0; i < count; i++) {
    step.is_whole() ? step.drop_doubts(i) : step.put(i, partial[i]);
    for (int lane : Lanes{has_doubts_ ? step.lanes : 0}) step.warp->set_doubt(step[i], lane, staged_doubt((lane * count + i) * size, size));
  }
}

void Transfers::store(const Step& step) {
  const u32 count = step.in->count - 2, size = step.in->size;
  if (step.in->has(Flag::RELEASE)) order_.fence(*step.block);
  const bool signals = step.in->has(Flag::STRONG) || (step.in->has(Flag::VOLATILE) && step.block->fenced);
  void* registers[8] = {};
  has_doubts_ = false;
  for (u32 i = 0; i < count; i++) {
    registers[i] = step.row<void>(2 + i);
    for (int lane : Lanes{step.lanes & step.warp->doubtful_lanes(step[2 + i])}) {
      const Doubt doubt = step.warp->doubt(step[2 + i], lane);
      for (int byte : Lanes{u32(doubt.bytes & low_bits(size))}) stage_doubts(), doubts_[(lane * count + i) * size + byte] = doubt.id;
    }
  }
  transpose<false>(size, count, stage_, registers);
  write(step, {0, step.in->number, step.in->has(Flag::IN_WINDOW), step.lanes, count * size, signals ? Kind::ATOMIC : Kind::WRITE});
  if (signals) order_.release(*step.block);
}

// The operands are the result, the address and its origin, and two values.
void Transfers::atomic(const Step& step, const Computation& computation) {
  const u32 size = step.in->size, width = size == 8 ? 8 : 4;
  if (step.in->has(Flag::RELEASE)) order_.fence(*step.block);
  order_.release(*step.block);
  if (step.in->has(Flag::ACQUIRE)) order_.acquire(*step.block);
  const Request request{1, step.in->number, step.in->has(Flag::IN_WINDOW), step.lanes, size, step.in->has(Flag::RETRIED) ? Kind::RETRY : Kind::ATOMIC};
  Row old = {}, updated;
  Doubt old_doubts[32];
  has_doubts_ = false;
  each_place(step, request, [&](const Place& place) {
    const int end = place.lane + std::max(place.bytes / size, 1u);
    if (place.region && place.region->space == Space::GLOBAL && !place.region->may_be_written) addresses_.expect_write(*place.region);
    read(step, request, place, place.lane * size);
    for (int lane = place.lane; lane < end; lane++) memcpy((u8*)&old + lane * width, stage_ + lane * size, size);
    computation.compute(&updated, &old, step.row(3), step.row(4), 0);
    for (int lane = place.lane; lane < end; lane++) {
      memcpy(stage_ + lane * size, (u8*)&updated + lane * width, size);
      if (has_doubts_) old_doubts[lane] = staged_doubt(lane * size, size);
      const u16 kept = step.in->has(Flag::REPLACES) ? 0 : old_doubts[lane].id;
      const Doubt first = step.warp->doubt(step[3], lane), second = step.warp->doubt(step[4], lane);
      const u16 doubt = std::max({kept, first.id, second.id});
      if (!doubt && !has_doubts_) continue;
      const u32 bytes = step.in->has(Flag::COMPARES) ? old_doubts[lane].bytes | first.bytes | second.bytes : ~0u;
      stage_doubts();
      for (u32 byte = 0; byte < size; byte++) doubts_[lane * size + byte] = bytes >> byte & 1 ? doubt : 0;
    }
    write(step, request, place);
  });
  if (step.in->has(Flag::ACQUIRE)) poll(step, 1, size);
  step.put(0, old);
  for (int lane : Lanes{has_doubts_ ? step.lanes : 0}) step.warp->set_doubt(step[0], lane, old_doubts[lane]);
}

// Each lane names a row of 16 bytes, and eight rows make a matrix.
void Transfers::load_matrices(const Step& step) {
  const int count = step.in->outputs;
  const bool is_transposed = step.in->has(Flag::TRANSPOSED);
  has_doubts_ = false;
  read(step, {count, step.in->number, step.in->has(Flag::IN_WINDOW), u32(low_bits(8 * count)), 16, Kind::READ});
  for (int i = 0; i < count; i++) {
    if (is_transposed) transpose_matrix(step.row(i), stage_ + 128 * i);
    else memcpy(step.row(i), stage_ + 128 * i, 128);
    step.drop_doubts(i);
    for (int lane = 0; has_doubts_ && lane < 32; lane++) {
      const int first = is_transposed ? lane % 4 * 16 + lane / 4 : 2 * lane, second = first + (is_transposed ? 8 : 1);
      const Doubt low = staged_doubt(128 * i + 2 * first, 2), high = staged_doubt(128 * i + 2 * second, 2);
      step.warp->set_doubt(step[i], lane, {std::max(low.id, high.id), u8(low.bytes | high.bytes << 2)});
    }
  }
}

// The operands are the target and the source, each with its origin, and how many bytes the source gives.
void Transfers::copy(const Step& step) {
  const u32 size = step.in->size, *given = step.row(4);
  const u32 whole = step.lanes & lanes_where([&](int lane) { return given[lane] >= size; });
  has_doubts_ = false;
  if (whole) read(step, {2, 0, false, whole, size, Kind::READ});
  for (int lane : Lanes{step.lanes & ~whole}) {
    memset(stage_ + lane * size, 0, size);
    if (!given[lane]) continue;
    const Request part{2, 0, false, 1u << lane, given[lane], Kind::READ};
    read(step, part, addresses_.place_of(step, part, lane, step.value(2, lane), step.row(3)[lane]), lane * size);
  }
  if (launch_.finds_races && !launch_.is_triton) order_.begin_copy(step);
  write(step, {0, step.in->number, step.in->has(Flag::IN_WINDOW), step.lanes, size, Kind::COPY});
}

void Transfers::finish(Region& region) {
  if (!launch_.shadow || region.variable >= 0) return;
  if (region.carries) launch_.shadow->stored(region.start, region.size, findings_.address_of(region.carries), launch_.title);
  if (!region.mask) region.written.each_run([&](u64 start, u64 end) { launch_.shadow->define(region.start + start, end - start); });
}

}  // namespace ptx
