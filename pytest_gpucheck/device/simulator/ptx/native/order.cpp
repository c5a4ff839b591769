#include "order.h"

namespace ptx {
namespace {

bool is_read(Kind kind) { return kind < Kind::WRITE; }
bool is_plain_write(Kind kind) { return kind == Kind::WRITE || kind == Kind::COPY; }

bool may_overlap(Kind a, Kind b) {
  if (a > b) std::swap(a, b);
  if (is_read(b)) return true;
  return a == Kind::READ ? b == Kind::RETRY : !is_plain_write(a) && b >= Kind::ATOMIC;
}

}  // namespace

u32 Order::tick() {
  if (now_ == ~0u) throw Stop{Status::TOO_LARGE};
  return ++now_;
}

void Order::begin_block(Block& block) {
  block.ordered = tick();
  block.fenced = 0, block.has_acquired = false;
  block.stamps.contexts.open.resize(1);
  block.stamps.first_alive = 1, block.stamps.last_change = 0, block.stamps.has_copies = false;
}

void Order::barrier(Block& block) {
  block.ordered = tick();
  u32 oldest = block.stamps.contexts.size();
  for (const Warp& warp : block.warps)
    if (!warp.copies.empty()) oldest = std::min(oldest, warp.copies.front().context);
  block.stamps.first_alive = oldest << thread_bits_;
}

void Order::begin_turn() {
  tick();
  global_.first_of_turn = global_.contexts.size() << thread_bits_;
}

void Order::release(Block& block) {
  if (!block.fenced) return;
  if (published_.size() <= block.number) published_.resize(block.number + 1);
  published_[block.number] = block.fenced;
}

void Order::acquire(Block& block) {
  block.has_acquired = true;
  if (block.number < published_.size()) block.ordered = std::max(block.ordered, published_[block.number]);
}

void Order::sync(Warp& warp, u32 lanes) {
  const u32 now = tick();
  if (lanes == warp.alive) return void(warp.synced = now);
  warp.synced_lanes.resize(32);
  std::array<u32, 32> latest{};
  for (int a : Lanes{lanes}) EACH_LANE(b) latest[b] = std::max(latest[b], warp.synced_lanes[a][b]);
  for (int b : Lanes{lanes}) latest[b] = now;
  for (int a : Lanes{lanes}) warp.synced_lanes[a] = latest;
}

// The stamp of the block's first thread, or 0 when there are none left.
u32 Order::add(Stamps& stamps, const Step& step, Kind kind, u32 writers) {
  if ((stamps.contexts.size() + 1) << thread_bits_ >> 32) return findings_.is_incomplete = true, 0;
  stamps.contexts.open.push_back(Context{now_, step.block->number, u32(step.pc), kind, writers});
  const u32 stamp = (stamps.contexts.size() - 1) << thread_bits_;
  if (kind != Kind::READ) stamps.last_change = stamp;
  return stamp;
}

u32 Order::stamp_of(Stamps& stamps, const Step& step, Kind kind) {
  if (kind == Kind::COPY) return copy_stamp_;
  const u32 site = step.pc << 4 | u32(kind);
  Stamps::Recent& recent = stamps.recent[site * 0x9e3779b1 >> 24];
  if (recent.time != now_ || recent.site != site) recent = {now_, site, add(stamps, step, kind, 0)};
  return recent.stamp;
}

void Order::begin_copy(const Step& step) {
  Stamps& stamps = step.block->stamps;
  stamps.has_copies = true;
  if ((copy_stamp_ = add(stamps, step, Kind::COPY, 0)))
    step.warp->copies.push_back({copy_stamp_ >> thread_bits_, step.lanes, step.warp->groups[first_of(step.lanes)]});
}

void Order::wait_for_copies(const Step& step) {
  std::erase_if(step.warp->copies, [&](const Warp::Copy& copy) {
    if (!(copy.lanes & step.lanes) || copy.group + step.in->number >= step.warp->groups[first_of(copy.lanes & step.lanes)]) return false;
    Context& context = step.block->stamps.contexts.open[copy.context];
    context.kind = Kind::WRITE, context.time = now_;
    return true;
  });
}

inline bool Order::precedes(const Use& use, u32 earlier) const {
  const Context context = context_of(use, earlier);
  const Block& block = *use.step.block;
  if (context.block != block.number) {
    const u32 published = context.block < published_.size() ? published_[context.block] : 0;
    // The last block to count itself in may reset the counter.
    const bool is_signal = context.kind >= Kind::ATOMIC || context.kind == Kind::VOLATILE_READ;
    return block.has_acquired && (context.time < published || (is_signal && (published || use.kind == Kind::WRITE)));
  }
  if (context.kind == Kind::COPY) return false;
  if (context.time < block.ordered) return true;
  const Warp& warp = *use.step.warp;
  const u32 other = thread_of(earlier) - warp.first_thread;
  if (other >= 32) return false;
  // Common reductions overwrite what a lane beside them has just read.
  if (other == u32(use.lane) || is_read(context.kind) || context.writers >> use.lane & 1 || context.time < warp.synced) return true;
  return !warp.synced_lanes.empty() && context.time < warp.synced_lanes[use.lane][other];
}

[[gnu::noinline]] u16 Order::race(const Use& use, u32 earlier) {
  const Context context = context_of(use, earlier);
  const Place& place = use.place;
  const u64 address = place.region->start + place.offset + (use.lane - place.lane) * use.size;
  Finding finding = Findings::about(Cause::RACE, use.step, use.lane, use.kind, place.region, address, use.size);
  finding.other = {context.pc, i64(context.kind), context.block, thread_of(earlier)};
  finding.parameter = place.parameter;
  const u16 doubt = findings_.doubt(finding);
  // Triton repeats a small tensor's loads in spare threads, and drops what they get.
  if (!(is_triton_ && is_read(use.kind) && context.block == use.step.block->number)) findings_.confirm(doubt);
  return doubt;
}

// The stamp for a write of the same value as an unordered one. Lanes that store it together may all read it.
u32 Order::twin_of(const Use& use, u32 last) {
  if (last >> 5 != use.stamp >> 5 || use.kind != Kind::WRITE) return use.stamp;
  if (together_in_ != &use.stamps) {
    const u32 first = add(use.stamps, use.step, use.kind, use.step.lanes);
    if (!first) return use.stamp;
    together_ = first + use.step.warp->first_thread, together_in_ = &use.stamps;
  }
  return together_ + use.lane;
}

inline bool Order::is_own_read(const Use& use, u32 stamp) const {
  const Context context = context_of(use, stamp);
  return is_read(context.kind) && context.block == use.step.block->number;
}

// What a Triton writer's own warp has read, another may have read as a spare.
inline bool Order::may_be_spare(const Use& use, const StampPage& page, u64 cell) const {
  for (int plane = 0; plane < page.planes; plane++)
    if (const u32 stamp = page.cells[cell + plane * page.plane_size()]; stamp && thread_of(stamp) / 32 == thread_of(use.stamp) / 32 && is_own_read(use, stamp))
      return true;
  return false;
}

// A plain write takes the first plane, and makes what came before it needless.
inline void Order::overwrite(Use& use, StampPage& page, u64 cell, bool changes) {
  u32* slots = page.cells.data() + cell;
  const u64 apart = page.plane_size();
  if (const u32 last = slots[0]; last && is_plain_write(context_of(use, last).kind)) {
    const bool is_this_store = last >> 5 == together_ >> 5 && &use.stamps == together_in_;
    if (is_this_store || !precedes(use, last)) {
      if (!changes) return void(slots[0] = is_this_store ? last : twin_of(use, last));
      race(use, last);
    }
  }
  const bool has_read = is_triton_ && may_be_spare(use, page, cell);
  for (int plane = 0; plane < page.planes; plane++) {
    const u32 stamp = slots[plane * apart];
    slots[plane * apart] = 0;
    if (stamp && !is_plain_write(context_of(use, stamp).kind) && !precedes(use, stamp) && !(has_read && is_own_read(use, stamp)))
      race(use, stamp);
  }
  slots[0] = use.stamp;
}

// Reads and atomics gather beside the last plain write. Two of a kind are enough: a later access that follows
// one of them because it is of the same warp cannot follow the other for that reason.
inline u16 Order::join(Use& use, StampPage& page, u64 cell) {
  const u64 apart = page.plane_size();
  int superseded = -1, alike = -1, alikes = 0, empty = -1;
  u16 doubt = 0;
  for (int plane = 0; plane < page.planes; plane++) {
    const u32 stamp = page.cells[cell + plane * apart];
    if (!stamp) {
      empty = empty < 0 ? plane : empty;
      continue;
    }
    const Context context = context_of(use, stamp);
    const bool is_ordered = precedes(use, stamp);
    // Of a scalar's many reads, that of the first warp may have been forgotten.
    auto is_spare = [&] { return is_triton_ && is_own_read(use, stamp) && (use.step.lanes == 1 || may_be_spare(use, page, cell)); };
    if (!is_ordered && !may_overlap(context.kind, use.kind) && !is_spare()) doubt = race(use, stamp);
    if (context.kind == use.kind) alike = plane, alikes++, superseded = is_ordered ? plane : superseded;
  }
  int plane = superseded >= 0 ? superseded : alikes >= 2 ? alike : empty;
  if (plane < 0 && page.planes < int(StampPage::kLayers)) page.add_plane();
  if (plane < 0) plane = page.planes - 1;
  page.cells[cell + plane * apart] = use.stamp;
  return doubt;
}

bool Order::note(const Step& step, const Place& place, u32 size, Kind kind, const u8* incoming, u16* doubts) {
  Stamps& stamps = place.region->space == Space::SHARED ? step.block->stamps : global_;
  const u32 of_block = stamp_of(stamps, step, kind);
  if (!of_block) return false;
  const u32 first = of_block + step.warp->first_thread + place.lane, thread_mask = (1u << thread_bits_) - 1;
  const int lane_shift = std::countr_zero(std::bit_ceil(size)), needed = std::countr_zero(place.offset | place.bytes | size | 16);
  // A write may also take the place of anything that its own thread has done.
  const u32 own_from = kind == Kind::WRITE && !stamps.has_copies ? stamps.first_of_turn : ~0u;
  // Between two barriers, a block often does nothing but read its shared memory.
  const u32 alive = stamps.first_alive;
  const bool only_reads = place.region->space == Space::SHARED && stamps.last_change < alive;
  Use use{step, place, stamps, kind, size};
  bool any_doubt = false;
  for (u32 done = 0, bytes; done < place.bytes; done += bytes) {
    const History::Part part = place.region->history.part_of(place.offset + done, place.bytes - done);
    StampPage& page = part.page;
    const u64 at = part.at;
    page.refine(needed);
    bytes = part.bytes;
    const u32 shift = page.shift, count = bytes >> shift;
    auto stamp_at = [=](u32 i) { return first + ((done + (i << shift)) >> lane_shift); };
    if (only_reads && page.planes == 1) page.add_plane();
    u32* cells = page.cells.data() + (at >> shift);
    const u64 apart = page.plane_size();
    if (only_reads) {
      for (u32 i = 0; i < count; i++) {
        const bool is_other_warps = cells[i] >= alive && ((cells[i] ^ first) & thread_mask) >= 32;
        cells[i + is_other_warps * apart] = stamp_at(i);
      }
      continue;
    }
    u32 others = 0;
    for (const u32* plane = cells; !others && plane < cells + page.planes * apart; plane += apart)
      for (u32 i = 0; i < count; i++)
        others |= (plane[i] >= alive) & ((plane[i] < own_from) | (((plane[i] ^ stamp_at(i)) & thread_mask) != 0));
    if (!others) {
      for (u32 i = 0; i < count; i++) cells[i] = stamp_at(i);
      continue;
    }
    for (u32 i = 0; i < count; i++) {
      const u32 byte = done + (i << shift);
      use.stamp = stamp_at(i), use.lane = place.lane + (use.stamp - first);
      if (is_plain_write(kind)) {
        overwrite(use, page, (at >> shift) + i, memcmp(incoming + byte, place.data + byte, 1 << shift));
      } else if (const u16 doubt = join(use, page, (at >> shift) + i); doubt && doubts) {
        if (!any_doubt) std::fill_n(doubts, place.bytes, 0);
        std::fill_n(doubts + byte, 1 << shift, doubt);
        any_doubt = true;
      }
    }
  }
  return any_doubt;
}

}  // namespace ptx
