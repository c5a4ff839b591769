#include "layouts.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "lock.h"
#include "log.h"

namespace gpucheck {
namespace {

constexpr size_t FIRST_SWEEP = 4 << 20, MAX_WEIGHT = 256 << 20;  // In bytes, like the two below.
size_t weight = 0, sweep_at = FIRST_SWEEP;
int last_id = 0;

struct Recent {
  const int64_t* numbers;
  uint32_t count;
  int id;
} recent[1 << 10];

auto& ids = *new std::unordered_map<std::string_view, int>;
auto& layouts = *new std::unordered_map<int, std::vector<int64_t>>;

std::string_view bytes_of(const auto& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)};
}

size_t weight_of(const std::vector<int64_t>& numbers) { return bytes_of(numbers).size() + 128; }

}  // namespace

int64_t span_of(const Layout& layout) {
  auto reach = [&](size_t first, size_t end) {
    int64_t bytes = 0;
    for (size_t i = first; i < end; i += 2) bytes += (layout[i] - 1) * layout[i + 1];
    return bytes;
  };
  size_t part = LAYOUT_SIZES + 2 * layout[LAYOUT_RANK];
  if (part == layout.size()) return layout[LAYOUT_ITEM] + reach(LAYOUT_SIZES, part);
  size_t runs = part + 1 + 2 * layout[part];
  return *std::max_element(layout.begin() + runs, layout.end()) + reach(part + 1, runs);
}

bool has_byte(const Layout& layout, int64_t offset) {
  size_t part = LAYOUT_SIZES + 2 * layout[LAYOUT_RANK];
  if (part != layout.size()) {
    for (size_t i = part + 1 + 2 * layout[part]; i < layout.size(); i += 2)
      if (layout[i] <= offset && offset < layout[i + 1]) return true;
    return false;
  }
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> steps;
  for (size_t i = LAYOUT_SIZES; i < part; i += 2)
    if (layout[i + 1]) steps.emplace_back(layout[i + 1], layout[i]);
  std::sort(steps.rbegin(), steps.rend());
  if (offset < 0) return false;
  for (auto [stride, size] : steps) offset -= std::min(offset / stride, size - 1) * stride;
  return offset < layout[LAYOUT_ITEM];
}

int layout_id(const Layout& layout) {
  uint64_t hash = 0;
  for (int64_t number : layout) hash = hash * 1000003 + number;
  Recent& known = recent[slot_of(hash, 10)];
  if (known.count == layout.size() && std::equal(layout.begin(), layout.end(), known.numbers, std::equal_to<>())) return known.id;
  auto found = ids.find(bytes_of(layout));
  if (found == ids.end()) {
    auto& numbers = layouts[++last_id];
    numbers.assign(layout.begin(), layout.end());
    weight += weight_of(numbers);
    found = ids.emplace(bytes_of(numbers), last_id).first;
  }
  known = {reinterpret_cast<const int64_t*>(found->first.data()), uint32_t(layout.size()), found->second};
  return known.id;
}

bool layouts_need_sweep() { return weight > sweep_at; }

bool has_room_for(const Layout& layout) {
  Lock lock;
  return layout.size() < 4096 || weight < MAX_WEIGHT;
}

extern "C" {

// The numbers stay valid until the layout is swept.
int tap_read_layout(int layout, const int64_t** numbers) {
  Lock lock;
  auto found = layouts.find(layout);
  if (found == layouts.end()) return 0;
  *numbers = found->second.data();
  return found->second.size();
}

bool tap_layouts_need_sweep() {
  Lock lock;
  return layouts_need_sweep();
}

// Forgets all but these, and those of the rows that have not been taken yet.
void tap_sweep_layouts(const int64_t* in_use, int count) {
  std::unordered_set<int> kept(in_use, in_use + count);
  Lock lock;
  for (const Row& row : waiting_rows()) kept.insert(row.layout);
  std::ranges::fill(recent, Recent{});
  std::erase_if(layouts, [&](const auto& entry) {
    if (kept.contains(entry.first)) return false;
    ids.erase(bytes_of(entry.second));
    weight -= weight_of(entry.second);
    return true;
  });
  sweep_at = FIRST_SWEEP + weight + std::min(weight, MAX_WEIGHT / 8);
}
}

}  // namespace gpucheck
