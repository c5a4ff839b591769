// The small form of what the machine notes about memory, for when the quick form would take too much room.
#pragma once
#include <deque>
#include <map>
#include <memory_resource>
#include <span>
#include <vector>

#include "lanes.h"

namespace ptx {

using Memory = std::pmr::memory_resource;

// Counts what is allocated through it.
class Room : public Memory {
 public:
  i64 bytes = 0, peak = 0;

 private:
  static constexpr i64 kHeader = 16;  // About what malloc adds.

  void* do_allocate(size_t size, size_t) override;
  void do_deallocate(void* start, size_t size, size_t) override;
  bool do_is_equal(const Memory& other) const noexcept override { return this == &other; }
};

struct Entry {
  u64 key, value;
};

// Entries in the order of their keys. Each is kept as its difference from the one before, in as few bits as its
// chunk needs, and equal differences in a row are kept once. So a regular pattern takes almost no room.
class PackedEntries {
 public:
  explicit PackedEntries(Memory* memory) : chunks_(memory) {}

  bool empty() const { return chunks_.empty() && open_.empty(); }

  // Appends those with keys from `low` up to `high`.
  void read(u64 low, u64 high, std::vector<Entry>& found) const;

  template <class Visit>
  void each(Visit visit) const {
    std::vector<Entry> found;
    for (const auto& [_, chunk] : chunks_) {
      found.clear(), chunk.read(0, ~0ull, found);
      for (const Entry& entry : found) visit(entry);
    }
  }

  // Call it for ranges of keys in rising order, and then `close`.
  void replace(u64 low, u64 high, std::span<const Entry> entries);
  void close();

 private:
  struct Chunk {
    Chunk(std::span<const Entry> entries, Memory* memory);
    void read(u64 low, u64 high, std::vector<Entry>& found) const;

    Entry first;
    u32 steps = 0;
    u8 widths[3] = {};  // Of a step's three numbers: the differences of key and value, and the repeats.
    u8 alignment = 0;   // The low bits that are zero in all differences of keys.
    std::pmr::vector<u8> bits;
  };

  void open(u64 key);
  void seal(size_t count);

  std::pmr::map<u64, Chunk> chunks_;  // By the lowest key that belongs in each.
  std::vector<Entry> open_;           // The chunk that is being changed, for the keys from low to high.
  u64 open_low_ = 0, open_high_ = 0;
};

// What the accesses of one instruction share, between two things that order a block's threads.
struct Context {
  u32 time, block;
  u32 pc : 28;
  Kind kind : 4;
  u32 writers;  // The lanes of the warp that wrote one value together, if any did.

  Context after(u32 more_time, u32 more_blocks) const {
    Context later = *this;
    later.time += more_time, later.block += more_blocks;
    return later;
  }
  bool operator==(const Context&) const = default;
};

// A list in which the rounds of a loop, and blocks that do the same, can be kept once. The first is no context.
class Contexts {
 public:
  explicit Contexts(Memory* memory) : open(1, memory), series_(memory), patterns_(memory) {}

  u64 size() const { return packed_ + open.size(); }
  Context operator[](u32 number) const { return number >= packed_ ? open[number - packed_] : unpacked(number); }
  void pack();

  std::pmr::deque<Context> open;  // Those since the last `pack`.

 private:
  // From `first` on, a pattern of `period` contexts repeats, each time that much later.
  struct Series {
    u32 first, pattern, period, time, blocks;
  };

  Context unpacked(u32 number) const;
  u32 repeats_at_front(Series& series) const;

  u32 packed_ = 0;
  std::pmr::deque<Series> series_;
  std::pmr::deque<Context> patterns_;
};

}  // namespace ptx
