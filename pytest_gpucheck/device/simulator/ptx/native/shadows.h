// What the machine notes about the bytes of a region. It takes room only near those that are touched.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

#include "lanes.h"

namespace ptx {

// An array whose items come into being, zeroed, when they are first asked for.
template <class Item>
class Sparse {
 public:
  Item& operator[](u64 index) {
    if (index - first_ < items_.size() && items_[index - first_]) [[likely]]
      return *items_[index - first_];
    return add(index);
  }

  template <class Visit>
  void each(Visit visit) const {
    for (u64 i = 0; i < items_.size(); i++)
      if (items_[i]) visit(first_ + i, *items_[i]);
  }

 private:
  [[gnu::noinline]] Item& add(u64 index) {
    if (items_.empty()) first_ = index;
    if (index < first_) {
      const u64 more = std::min(first_, std::max<u64>(first_ - index, items_.size()));
      items_.resize(items_.size() + more);
      std::move_backward(items_.begin(), items_.end() - more, items_.end());
      first_ -= more;
    }
    if (index - first_ >= items_.size()) items_.resize(index - first_ + 1);
    return *(items_[index - first_] = std::make_unique<Item>());
  }

  u64 first_ = 0;
  std::vector<std::unique_ptr<Item>> items_;
};

class ByteSet {
 public:
  [[gnu::always_inline]] void add(u64 start, u64 bytes) {
    for (const u64 end = start + bytes; start < end;) {
      u64* word = &pages_[start / kPage][start % kPage / 64];
      const u64 stop = std::min(end, (start / kPage + 1) * kPage);
      u64 bits = ~0ull << start % 64;
      for (start = (start | 63) + 1; start < stop; start += 64, bits = ~0ull) *word++ |= bits;
      *word |= bits & ~0ull >> (start - stop);
      start = stop;
    }
  }

  // Calls `visit` with the start and end of each run, in order.
  template <class Visit>
  void each_run(Visit visit) const {
    u64 start = 0, end = 0;
    bool is_inside = false;
    auto flip = [&](u64 at) {
      if (!(is_inside = !is_inside)) return void(end = at);
      if (at == end) return;  // It goes on in the next page.
      if (end) visit(start, end);
      start = at;
    };
    pages_.each([&](u64 number, const auto& words) {
      u64 inside = 0, at = number * kPage;
      u64 in_all = ~0ull;
      for (u64 word : words) in_all &= word;
      if (in_all == ~0ull) return flip(at), flip(at + kPage);
      for (u64 word : words) {
        for (u64 edges = word ^ (word << 1 | inside); edges; edges &= edges - 1) flip(at + std::countr_zero(edges));
        inside = word >> 63, at += 64;
      }
      if (inside) flip(at);
    });
    if (end) visit(start, end);
  }

 private:
  static constexpr u64 kPage = 8192;
  Sparse<std::array<u64, kPage / 64>> pages_;
};

// The accesses that a later one may race with, as stamps. A cell is as wide as the narrowest access to its page,
// and a page has a second and third plane of cells only once one of its cells must remember that many.
class History {
 public:
  static constexpr u64 kPage = 1024;
  static constexpr int kMostPlanes = 3;

  struct Page {
    std::vector<u32> cells;
    int shift = 0, planes = 0;

    u64 plane_size() const { return kPage >> shift; }
    void add_plane() { cells.resize(++planes * plane_size()); }

    void refine(int needed) {
      if (!planes) return shift = needed, add_plane();
      if (needed >= shift) return;
      std::vector<u32> finer(cells.size() << (shift - needed));
      for (u64 i = 0; i < finer.size(); i++) finer[i] = cells[i >> (shift - needed)];
      cells = std::move(finer), shift = needed;
    }
  };

  Page& page_at(u64 offset) { return groups_[offset / kPage / kGroup][offset / kPage % kGroup]; }

  void clear() {
    groups_.each([](u64, auto& pages) {
      for (Page& page : pages) page.cells.clear(), page.planes = 0;
    });
  }

 private:
  static constexpr u64 kGroup = 16;
  Sparse<std::array<Page, kGroup>> groups_;
};

}  // namespace ptx
