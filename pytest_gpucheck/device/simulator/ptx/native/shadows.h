// What the machine notes about the bytes of a region: in pages that are quick to change, until they are packed.
#pragma once
#include <algorithm>
#include <unordered_map>

#include "packed.h"

namespace ptx {

// A Page covers up to kSize bytes. It turns each of its kLayers into entries, whose keys are offsets, and back.
template <class Page>
class Pages {
 public:
  explicit Pages(Memory* memory) : pages_(memory) {}

  struct Part {
    Page& page;
    u64 at, bytes;
  };

  // The first part of an access that lies in one page.
  [[gnu::always_inline]] Part part_of(u64 offset, u64 bytes) {
    const u64 at = offset & (page_size_ - 1), start = offset - at;
    Recent& recent = recent_[start * 0x9e3779b97f4a7c15 >> 58];
    if (recent.start != start) [[unlikely]] recent = {start, &open(start)};
    accessed_ += bytes = std::min(bytes, page_size_ - at);
    return {*recent.page, at, bytes};
  }

  void pack() {
    if (pages_.empty()) return;
    std::vector<u64> starts;
    for (const auto& [start, _] : pages_) starts.push_back(start);
    std::ranges::sort(starts);
    while (layers_.size() < Page::kLayers) layers_.emplace_back(memory());
    for (u64 start : starts) {
      const auto page = pages_.extract(start);
      for (size_t layer = 0; layer < Page::kLayers; layer++) {
        entries_.clear(), page.mapped().list(layer, start, entries_);
        if (!entries_.empty() || !layers_[layer].empty()) layers_[layer].replace(start, start + page_size_, entries_);
      }
    }
    for (PackedEntries& layer : layers_) layer.close();
    // Scattered accesses would unpack a whole page each, so they get small ones for a while.
    if (small_rounds_) small_rounds_--;
    else if (accessed_ < starts.size() * page_size_ / 64) small_rounds_ = 8;
    page_size_ = small_rounds_ ? Page::kSmallSize : Page::kSize;
    pages_ = decltype(pages_)(memory()), recent_ = {}, accessed_ = 0;
  }

 protected:
  std::pmr::unordered_map<u64, Page> pages_;  // By their starts. What is packed of them is out of date.
  std::vector<PackedEntries> layers_;

 private:
  struct Recent {
    u64 start = ~0ull;
    Page* page = nullptr;
  };

  Memory* memory() const { return pages_.get_allocator().resource(); }

  [[gnu::noinline]] Page& open(u64 start) {
    const auto [found, is_new] = pages_.try_emplace(start, page_size_, memory());
    for (size_t layer = 0; is_new && layer < layers_.size(); layer++) {
      entries_.clear(), layers_[layer].read(start, start + page_size_, entries_);
      for (const auto& [key, value] : entries_) found->second.put(layer, key - start, value);
    }
    return found->second;
  }

  u64 page_size_ = Page::kSize, accessed_ = 0;
  int small_rounds_ = 0;
  std::array<Recent, 64> recent_;
  std::vector<Entry> entries_;
};

// A bit for each byte. An entry is a run of bytes within a small page, with its length.
struct BitPage {
  static constexpr u64 kSize = 8192, kSmallSize = 512, kLayers = 1;
  std::pmr::vector<u64> words;

  BitPage(u64 size, Memory* memory) : words(size / 64, memory) {}

  // Returns how many of the bytes are new.
  [[gnu::always_inline]] u64 put(size_t, u64 start, u64 bytes) {
    const u64 end = start + bytes;
    u64 *word = &words[start / 64], bits = ~0ull << start % 64, added = 0;
    auto set = [&](u64 bits) { added += std::popcount(bits & ~*word), *word++ |= bits; };
    for (start = (start | 63) + 1; start < end; start += 64, bits = ~0ull) set(bits);
    set(bits & ~0ull >> (start - end));
    return added;
  }

  void list(size_t, u64 at, std::vector<Entry>& runs) const {
    u64 inside = 0;
    for (u64 word : words) {
      for (u64 edges = word ^ (word << 1 | inside); edges; edges &= edges - 1) {
        const u64 edge = at + std::countr_zero(edges);
        if (word & edges & -edges) runs.push_back({edge, kSmallSize - edge % kSmallSize});
        else runs.back().value = edge - runs.back().key;
      }
      at += 64, inside = at % kSmallSize ? word >> 63 : 0;
    }
  }
};

class ByteSet : public Pages<BitPage> {
 public:
  using Pages::Pages;

  u64 size() const { return size_; }

  [[gnu::always_inline]] void add(u64 start, u64 bytes) {
    while (bytes) {
      const Part part = part_of(start, bytes);
      size_ += part.page.put(0, part.at, part.bytes);
      start += part.bytes, bytes -= part.bytes;
    }
  }

  // Calls `visit` with the start and end of each run, in order.
  template <class Visit>
  void each_run(Visit visit) {
    if (!size_) return;
    pack();
    u64 start = 0, end = 0;
    layers_[0].each([&](const Entry& run) {
      if (run.key != end && end) visit(start, end);
      if (run.key != end) start = run.key;
      end = run.key + run.value;
    });
    visit(start, end);
  }

 private:
  u64 size_ = 0;
};

// The accesses that a later one may race with, as stamps. A cell is as wide as the narrowest access to its page,
// and a page has a second and third plane of cells only once one of its cells must remember that many.
struct StampPage {
  static constexpr u64 kSize = 1024, kSmallSize = 32, kLayers = 3;
  std::pmr::vector<u32> cells;
  u32 size;
  u16 shift = 0, planes = 0;

  StampPage(u64 size, Memory* memory) : cells(memory), size(size) {}

  u64 plane_size() const { return size >> shift; }

  void add_plane() {
    cells.reserve(++planes * plane_size());
    cells.resize(planes * plane_size());
  }

  void refine(int needed) {
    if (!planes) return shift = needed, add_plane();
    if (needed >= shift) return;
    std::pmr::vector<u32> finer(cells.size() << (shift - needed), cells.get_allocator());
    for (u64 i = 0; i < finer.size(); i++) finer[i] = cells[i >> (shift - needed)];
    cells = std::move(finer), shift = needed;
  }

  // An entry's value is the stamp, with the shift above it.
  void put(size_t plane, u64 offset, u64 value) {
    refine(value >> 32);
    while (planes <= plane) add_plane();
    std::fill_n(&cells[plane * plane_size() + (offset >> shift)], 1 << ((value >> 32) - shift), u32(value));
  }

  void list(size_t plane, u64 start, std::vector<Entry>& entries) const {
    if (plane >= planes) return;
    const u32* stamps = cells.data() + plane * plane_size();
    for (u64 i = 0; i < plane_size(); i++)
      if (stamps[i]) entries.push_back({start + (i << shift), u64(shift) << 32 | stamps[i]});
  }
};

class History : public Pages<StampPage> {
 public:
  using Pages::Pages;

  // Of shared memory, which is small and never packed.
  void clear() {
    for (auto& [_, page] : pages_) page.cells.clear(), page.planes = 0;
  }
};

}  // namespace ptx
