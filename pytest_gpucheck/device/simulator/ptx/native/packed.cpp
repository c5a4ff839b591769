#include "packed.h"

#include <algorithm>
#include <memory>

namespace ptx {
namespace {

constexpr size_t kMostEntries = 192;  // Of a chunk. A change rewrites all of them.
constexpr u32 kLongestPeriod = 64, kFewestRepeats = 8;

// Keeps a small negative difference small.
u64 folded(u64 difference) { return difference << 1 ^ u64(i64(difference) >> 63); }
u64 unfolded(u64 bits) { return bits >> 1 ^ -(bits & 1); }

}  // namespace

void* Room::do_allocate(size_t size, size_t) {
  void* start = operator new(size);
  peak = std::max(peak, bytes += size + kHeader);
  return start;
}

void Room::do_deallocate(void* start, size_t size, size_t) {
  bytes -= size + kHeader;
  operator delete(start);
}

// No number has more than 56 bits, so one load of eight bytes holds it.
PackedEntries::Chunk::Chunk(std::span<const Entry> entries, Memory* memory) : first(entries[0]), bits(memory) {
  const auto numbers = std::make_unique_for_overwrite<std::array<u64, 3>[]>(entries.size());
  u64 any[3] = {};
  for (size_t i = 1; i < entries.size(); i++) {
    const u64 key = entries[i].key - entries[i - 1].key, value = folded(entries[i].value - entries[i - 1].value);
    if (steps && numbers[steps - 1][0] == key && numbers[steps - 1][1] == value) any[2] |= ++numbers[steps - 1][2];
    else numbers[steps++] = {key, value, 0}, any[0] |= key, any[1] |= value;
  }
  if (!steps) return;
  alignment = std::countr_zero(any[0]), any[0] >>= alignment;
  for (int i = 0; i < 3; i++) widths[i] = std::bit_width(any[i]);
  bits.resize(u64(steps) * (widths[0] + widths[1] + widths[2]) / 8 + 8);
  u8* to = bits.data();
  u64 word = 0, filled = 0;
  auto put = [&](u64 number, int width) {
    word |= number << filled, filled += width;
    memcpy(to, &word, 8);
    to += filled / 8, word >>= filled & ~7, filled %= 8;
  };
  for (const auto& [key, value, repeats] : std::span(numbers.get(), steps))
    put(key >> alignment, widths[0]), put(value, widths[1]), put(repeats, widths[2]);
}

void PackedEntries::Chunk::read(u64 low, u64 high, std::vector<Entry>& found) const {
  const u8* from = bits.data();
  u64 at = 0;
  auto take = [&](int width) {
    u64 word;
    memcpy(&word, from + at / 8, 8);
    word >>= at % 8, at += width;
    return word & ((1ull << width) - 1);
  };
  auto [key, value] = first;
  if (key >= low && key < high) found.push_back(first);
  for (u32 step = 0; step < steps && key < high; step++) {
    const u64 apart = take(widths[0]) << alignment, change = unfolded(take(widths[1]));
    u64 count = take(widths[2]) + 1;
    if (key + count * apart < low) [[likely]] {
      key += count * apart, value += count * change;
      continue;
    }
    while (count-- && (key += apart) < high)
      if (value += change; key >= low) {
        Entry& entry = found.emplace_back();
        entry.key = key, entry.value = value;
      }
  }
}

void PackedEntries::read(u64 low, u64 high, std::vector<Entry>& found) const {
  auto chunk = chunks_.upper_bound(low);
  if (chunk != chunks_.begin()) --chunk;
  for (; chunk != chunks_.end() && chunk->first < high; ++chunk) chunk->second.read(low, high, found);
}

// Makes a chunk of the first open entries.
void PackedEntries::seal(size_t count) {
  if (count) chunks_.try_emplace(open_low_, std::span(open_.data(), count), chunks_.get_allocator().resource());
  open_.erase(open_.begin(), open_.begin() + count);
  if (!open_.empty()) open_low_ = open_[0].key;
}

void PackedEntries::close() {
  while (open_.size() > kMostEntries) seal(open_.size() / (open_.size() / kMostEntries + 1));
  seal(open_.size());
  open_high_ = 0;
}

void PackedEntries::open(u64 key) {
  close();
  auto after = chunks_.upper_bound(key);
  open_low_ = 0, open_high_ = after == chunks_.end() ? ~0ull : after->first;
  if (after == chunks_.begin()) return;
  open_low_ = (--after)->first;
  after->second.read(0, ~0ull, open_);
  chunks_.erase(after);
}

void PackedEntries::replace(u64 low, u64 high, std::span<const Entry> entries) {
  auto from = [](auto& among, u64 key) { return std::ranges::lower_bound(among, key, {}, &Entry::key); };
  for (u64 end; low < high; low = end) {
    if (low >= open_high_ || open_.size() > 4 * kMostEntries) open(low);
    end = std::min(high, open_high_);
    const auto rest = from(entries, end);
    open_.insert(open_.erase(from(open_, low), from(open_, end)), entries.begin(), rest);
    entries = {rest, entries.end()};
  }
}

Context Contexts::unpacked(u32 number) const {
  const Series& series = std::ranges::upper_bound(series_, number, {}, &Series::first)[-1];
  const u32 round = (number - series.first) / series.period, within = (number - series.first) % series.period;
  return patterns_[series.pattern + within].after(round * series.time, round * series.blocks);
}

// How many of the open contexts the series with the shortest period covers, or 0 if there is none.
u32 Contexts::repeats_at_front(Series& series) const {
  for (u32 period = 1; period <= kLongestPeriod && period < open.size(); period++) {
    const u32 time = open[period].time - open[0].time, blocks = open[period].block - open[0].block;
    u32 end = period;
    while (end < open.size() && open[end] == open[end - period].after(time, blocks)) end++;
    if (end - period >= std::max(period, kFewestRepeats)) return series = {packed_, u32(patterns_.size()), period, time, blocks}, end;
  }
  return 0;
}

void Contexts::pack() {
  while (open.size() > 2 * kLongestPeriod) {
    Series series;
    u32 count = repeats_at_front(series);
    if (count) series_.push_back(series);
    else if (series_.empty() || series_.back().period != ~0u) series_.push_back({packed_, u32(patterns_.size()), ~0u, 0, 0});
    patterns_.insert(patterns_.end(), open.begin(), open.begin() + (count ? series.period : 1));
    count = std::max(count, 1u);
    open.erase(open.begin(), open.begin() + count), packed_ += count;
  }
}

}  // namespace ptx
