#include "indexed.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "lock.h"

namespace gpucheck {
namespace {

using Numbers = c10::SmallVector<int64_t, 6>;
using Dimensions = c10::SmallVector<std::pair<int64_t, int64_t>, 6>;  // Each is a size and a byte stride.

// The offset for an index that is out of range, which the operator refuses. A sum with it stays negative.
constexpr int64_t NOWHERE = INT64_MIN / 128;

// A tensor of indices, by its address alone, as a CUDA graph holds it.
struct Index {
  const char* data = nullptr;
  bool is_given = false, is_mask = false;
  int64_t item = 0;
  Numbers sizes, strides;

  Index() = default;
  explicit Index(const c10::TensorImpl& tensor)
      : is_given(true), is_mask(gpucheck::is_mask(tensor)), item(tensor.itemsize()), sizes(tensor.sizes()) {
    data = reinterpret_cast<const char*>(address_of(tensor.unsafe_storage())) + tensor.storage_offset() * item;
    for (int64_t stride : tensor.strides()) strides.push_back(stride * item);
  }

  int64_t at(int64_t offset) const {
    const char* place = data + offset;
    return item == 8 ? *reinterpret_cast<const int64_t*>(place) : item == 4 ? *reinterpret_cast<const int32_t*>(place) : *place;
  }
};

struct Selection {
  Selector selector;
  int64_t dimension;
  std::vector<Index> indices;
};

// Calls `visit` with each position's offset by the two sets of strides.
template <class Visit>
void walk(c10::IntArrayRef sizes, const int64_t* one, const int64_t* two, int64_t first, int64_t second, Visit&& visit) {
  if (sizes.empty()) return visit(first, second);
  for (int64_t left = sizes[0]; left; left--, first += *one, second += *two)
    sizes.size() == 1 ? visit(first, second) : walk(sizes.slice(1), one + 1, two + 1, first, second, visit);
}

int64_t offset_of(int64_t index, std::pair<int64_t, int64_t> dimension) {
  auto [size, stride] = dimension;
  return index < -size || index >= size ? NOWHERE : (index < 0 ? index + size : index) * stride;
}

// Writes a part at the end of a layout: the same view, at each of some offsets.
class Part {
 public:
  Part(Layout& layout, Dimensions view) : layout_(layout), run_(layout[LAYOUT_ITEM]) {
    std::ranges::sort(view, {}, [](auto dimension) { return dimension.second; });
    size_t count = layout.size();
    layout.push_back(0);
    for (auto [size, stride] : view) {
      if (size == 1 || !stride) continue;
      if (stride <= run_ && !layout[count]) run_ += (size - 1) * stride;
      else layout.append({size, stride}), layout[count]++;
    }
    first_run_ = layout.size();
  }

  void add(int64_t offset) {
    if (offset < 0 || is_too_large()) return;
    if (!is_empty() && layout_.end()[-2] <= offset && offset <= layout_.back())
      layout_.back() = std::max(layout_.back(), offset + run_);
    else
      layout_.push_back(offset), layout_.push_back(offset + run_);
  }

  bool is_empty() const { return layout_.size() == first_run_; }
  bool is_too_large() const { return layout_.size() - first_run_ > 2 * size_t(MAX_RUNS); }

  // Makes the lowest run start at 0, and returns where it started.
  int64_t rebase() {
    int64_t lowest = *std::min_element(layout_.begin() + first_run_, layout_.end());
    for (size_t i = first_run_; i < layout_.size(); i++) layout_[i] -= lowest;
    return lowest;
  }

 private:
  Layout& layout_;
  int64_t run_;
  size_t first_run_;
};

// The offsets that one index of `tensor[i, j]` contributes, in the shape that is broadcast with the others'.
struct Term {
  Numbers sizes;
  std::vector<int64_t> offsets;
};

std::optional<Term> term_of(const Index& index, c10::ArrayRef<std::pair<int64_t, int64_t>> dimensions) {
  Term term{index.sizes, {}};
  const int64_t* strides = index.strides.data();
  if (!index.is_mask) {
    walk(index.sizes, strides, strides, 0, 0,
         [&](int64_t at, int64_t) { term.offsets.push_back(offset_of(index.at(at), dimensions[0])); });
    return term;
  }
  Numbers targets;
  for (size_t i = 0; i < dimensions.size(); i++) {
    if (dimensions[i].first != index.sizes[i]) return {};
    targets.push_back(dimensions[i].second);
  }
  walk(index.sizes, strides, targets.data(), 0, 0, [&](int64_t at, int64_t offset) {
    if (index.at(at)) term.offsets.push_back(offset);
  });
  term.sizes = {int64_t(term.offsets.size())};
  return term;
}

std::optional<Term> broadcast_sum(const Term& one, const Term& two) {
  size_t rank = std::max(one.sizes.size(), two.sizes.size());
  Term sum{Numbers(rank, 1), {}};
  Numbers strides[2] = {Numbers(rank, 0), Numbers(rank, 0)};
  for (int side : {0, 1}) {
    const Numbers& sizes = side ? two.sizes : one.sizes;
    for (int64_t back = 1, stride = 1; back <= int64_t(sizes.size()); stride *= sizes.end()[-back++]) {
      int64_t size = sizes.end()[-back], &common = sum.sizes.end()[-back];
      if (size == 1) continue;
      if (common != 1 && common != size) return {};
      common = size, strides[side].end()[-back] = stride;
    }
  }
  walk(sum.sizes, strides[0].data(), strides[1].data(), 0, 0,
       [&](int64_t first, int64_t second) { sum.offsets.push_back(one.offsets[first] + two.offsets[second]); });
  return sum;
}

// Each of these gives nothing for arguments that the operator will refuse.

std::optional<Part> by_indices(Layout& layout, c10::ArrayRef<std::pair<int64_t, int64_t>> left, const std::vector<Index>& indices) {
  Dimensions view;
  std::optional<Term> sum;
  for (const Index& index : indices) {
    size_t used = index.is_mask ? index.sizes.size() : 1;
    if (used > left.size()) return {};
    if (index.is_given) {
      auto term = term_of(index, left.slice(0, used));
      if (!(sum = term && sum ? broadcast_sum(*sum, *term) : std::move(term))) return {};
    } else {
      view.push_back(left[0]);
    }
    left = left.slice(used);
  }
  if (!sum) return {};
  view.append(left.begin(), left.end());
  Part part(layout, view);
  for (int64_t offset : sum->offsets) part.add(offset);
  return part;
}

std::optional<Part> by_element(Layout& layout, const Dimensions& dimensions, size_t along, Index index) {
  if (index.sizes.empty()) index.sizes = index.strides = {1};
  if (index.sizes.size() != dimensions.size()) return {};
  Numbers strides;
  for (size_t i = 0; i < dimensions.size(); i++) strides.push_back(i == along ? 0 : dimensions[i].second);
  Part part(layout, {});
  walk(index.sizes, index.strides.data(), strides.data(), 0, 0,
       [&](int64_t at, int64_t offset) { part.add(offset + offset_of(index.at(at), dimensions[along])); });
  return part;
}

Part by_position(Layout& layout, const Dimensions& dimensions, const Index& index) {
  int64_t count = 1;
  for (auto [size, stride] : dimensions) count *= size;
  Part part(layout, {});
  walk(index.sizes, index.strides.data(), index.strides.data(), 0, 0, [&](int64_t at, int64_t) {
    int64_t position = offset_of(index.at(at), {count, 1}), offset = 0;
    if (position < 0) return;
    for (size_t i = dimensions.size(); i--; position /= dimensions[i].first)
      offset += position % dimensions[i].first * dimensions[i].second;
    part.add(offset);
  });
  return part;
}

std::optional<Part> by_mask(Layout& layout, Dimensions dimensions, const Index& mask) {
  while (dimensions.size() < mask.sizes.size()) dimensions.insert(dimensions.begin(), {1, 0});
  size_t leading = dimensions.size() - mask.sizes.size();
  Dimensions view(dimensions.begin(), dimensions.begin() + leading);
  Numbers strides;
  for (size_t i = 0; i < mask.sizes.size(); i++) {
    auto [size, stride] = dimensions[leading + i];
    if (mask.sizes[i] == 1) view.push_back({size, stride});
    else if (size != 1 && size != mask.sizes[i]) return {};
    strides.push_back(size == 1 ? 0 : stride);
  }
  Part part(layout, view);
  walk(mask.sizes, mask.strides.data(), strides.data(), 0, 0, [&](int64_t at, int64_t offset) {
    if (mask.at(at)) part.add(offset);
  });
  return part;
}

std::optional<Part> part_of(Layout& layout, const Selection& selection) {
  Dimensions dimensions;
  for (size_t i = LAYOUT_SIZES; i < layout.size(); i += 2) dimensions.push_back({layout[i], layout[i + 1]});
  if (selection.selector == BY_INDICES) return by_indices(layout, dimensions, selection.indices);
  const Index& index = selection.indices.at(0);
  if (selection.selector == BY_MASK) return by_mask(layout, dimensions, index);
  if (dimensions.empty()) dimensions.push_back({1, 0});
  int64_t along = offset_of(selection.dimension, {dimensions.size(), 1});
  if (along < 0 || index.is_mask) return {};
  if (selection.selector == BY_POSITION) return by_position(layout, dimensions, index);
  if (selection.selector == BY_ELEMENT) return by_element(layout, dimensions, along, index);
  std::vector<Index> indices(along);
  indices.push_back(index);
  return by_indices(layout, dimensions, indices);
}

// The kind becomes NOTHING if nothing is selected.
Access selected(const Access& whole, const Selection& selection) {
  Access access = whole;
  auto part = part_of(access.layout, selection);
  if (!part || part->is_empty()) {
    access.row.kind = NOTHING;
  } else if (part->is_too_large() || !has_room_for(access.layout)) {
    access = whole;
    access.row.kind = of_unknown_part(whole.row.kind);
  } else {
    access.row.start += part->rebase();
  }
  return access;
}

// The simulator's, in replays.cpp. If it is set, the host can read the device's memory.
bool (*at_each_replay)(const c10::Stream&, const std::vector<c10::Storage>&, std::function<void()>&) = nullptr;
thread_local std::vector<Access> replayed;

bool is_usable(const c10::TensorImpl& index) {
  bool is_integer = index.dtype() == c10::kLong || index.dtype() == c10::kInt;
  return (is_integer || is_mask(index)) && (index.is_cpu() || (index.is_cuda() && at_each_replay)) &&
      !index.is_neg() && address_of(index.unsafe_storage());
}

// During a capture, the indices that count are those that each replay finds.
bool is_left_to_replays(const Access& whole, const Selection& selection, const Indices& indices) {
  std::vector<c10::Storage> storages;
  for (const auto* index : indices)
    if (index && index->is_cuda()) storages.push_back(index->unsafe_storage());
  if (storages.empty() || storages.size() + std::ranges::count(indices, nullptr) < indices.size()) return false;
  std::function<void()> select = [whole, selection] {
    if (logging) guarded([&] { replayed.push_back(selected(whole, selection)); });
  };
  return at_each_replay(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(storages[0].device()), storages, select);
}

}  // namespace

bool narrow(Access& access, Selector selector, int64_t dimension, const Indices& indices) {
  if (std::ranges::any_of(indices, [](auto* index) { return index && !index->numel(); })) return false;
  if (!indices.empty() && std::ranges::all_of(indices, [](auto* index) { return !index || is_usable(*index); })) {
    Selection selection{selector, dimension, {}};
    for (const auto* index : indices) selection.indices.push_back(index ? Index(*index) : Index());
    if (!is_left_to_replays(access, selection, indices)) return (access = selected(access, selection)).row.kind != NOTHING;
  }
  access.row.kind = of_unknown_part(access.row.kind);
  return true;
}

extern "C" {

void tap_use_simulator(decltype(at_each_replay) function) { at_each_replay = function; }

void tap_forget_replayed() { replayed.clear(); }

// What this thread's replay selected, as rows with the tick and argument of the capture. Valid until its next call.
int64_t tap_read_replayed(const Row** first) {
  thread_local std::vector<Row> rows;
  rows.clear();
  Lock lock;
  for (const Access& access : replayed) {
    rows.push_back(access.row);
    if (access.row.kind != NOTHING) rows.back().layout = layout_id(access.layout);
  }
  *first = rows.data();
  return rows.size() * sizeof(Row);
}
}

}  // namespace gpucheck
