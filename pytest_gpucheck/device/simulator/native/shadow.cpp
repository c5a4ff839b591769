#include "shadow.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "memory.h"

namespace simulator::shadow {
namespace {

using Lock = std::lock_guard<std::mutex>;

struct Report {  // As in shadow.py.
  int use, site, birth, born_at, computed_at, line, count;
  const char *op, *computed_by, *file;

  auto key() const { return std::tuple(use, site, born_at, op, line); }
};

// All under state_mutex.
auto& regions = *new std::map<const char*, std::shared_ptr<Region>>;
auto& captured_inputs = *new std::map<const char*, size_t>;
auto& names = *new std::set<std::string, std::less<>>;
auto& reports = *new std::map<decltype(Report().key()), Report>;

// The tap's. They take its lock, so they are never called under ours.
int (*current_site)() = nullptr;
bool (*is_hidden)() = nullptr;

thread_local std::vector<std::shared_ptr<Region>> opened;

const char* interned(std::string_view name) {
  auto found = names.find(name);
  return (found == names.end() ? names.emplace(name).first : found)->c_str();
}

// The offset of the first byte that is not defined, or `size`.
size_t first_undefined(const uint8_t* mask, size_t size) {
  static const std::string defined(256, char(kDefined));
  size_t at = 0;
  while (at + defined.size() <= size && !memcmp(mask + at, defined.data(), defined.size())) at += defined.size();
  while (at < size && mask[at] == kDefined) at++;
  return at;
}

// Calls `visit` with the start of each run, until it returns true.
template <class Visit>
bool any_run(const View& view, uint8_t* first, size_t depth, Visit&& visit) {
  if (!depth) return visit(first);
  auto [stride, count] = view.steps[depth - 1];
  for (size_t i = 0; i < count; i++)
    if (any_run(view, first + i * stride, depth - 1, visit)) return true;
  return false;
}

template <class Visit>
void each_run(const View& view, const Region& region, Visit visit) {
  any_run(view, region.mask_at(view.first), view.steps.size(), visit);
}

void add_mask(Region& region) {
  if (region.mask) return;
  size_t size = region.size;
  if (size < kMiB) {
    region.mask.reset(new uint8_t[size](), std::default_delete<uint8_t[]>());
  } else {  // A page takes memory only once something in it is written.
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    region.mask.reset((uint8_t*)pages, [size](uint8_t* start) { munmap(start, size); });
  }
  memset(region.mask.get(), kDefined, region.settled);
}

void erase(const char* start, size_t bytes) {
  auto entry = regions.lower_bound(start);
  if (entry != regions.begin())
    if (auto before = std::prev(entry); before->first + before->second->size > start) entry = before;
  regions.erase(entry, regions.lower_bound(start + bytes));
  has_regions = !regions.empty();
}

// Returns whether the region has become defined, and is gone.
bool settle(Region& region) {
  if (region.launches) return false;
  if (region.mask) region.settled += first_undefined(region.mask.get() + region.settled, region.size - region.settled);
  if (region.settled < region.size) return false;
  erase(region.start, region.size);
  return true;
}

std::shared_ptr<Region> find(const View& view) {
  if (!view.span) return nullptr;
  auto entry = regions.lower_bound(view.first + view.span);
  if (entry == regions.begin()) return nullptr;
  auto region = (--entry)->second;
  if (region->start + region->size <= view.first) return nullptr;
  if (region->start <= view.first && view.first + view.span <= region->start + region->size) return region;
  erase(view.first, view.span);  // A graph's temporaries lie across the bounds of the earlier ones.
  return nullptr;
}

std::shared_ptr<Region> add(Region region) {
  erase(region.start, region.size);
  has_regions = true;
  return regions[region.start] = std::make_shared<Region>(region);
}

bool is_captured_input(const View& view) {
  auto entry = captured_inputs.lower_bound(view.first + view.span);
  return entry != captured_inputs.begin() && (--entry, entry->first + entry->second > view.first);
}

bool is_settled(const View& view, const Region& region) { return view.first + view.span <= region.start + region.settled; }

std::optional<Origin> first_origin(const View& view) {
  auto region = find(view);
  if (!region || is_settled(view, *region)) return {};
  if (!region->mask) return region->own;
  std::optional<Origin> origin;
  each_run(view, *region, [&](uint8_t* run) {
    if (size_t at = first_undefined(run, view.run); at < view.run) origin = region->origin(run[at]);
    return origin.has_value();
  });
  return origin;
}

// Null outside device memory, as in that which another process can write.
std::shared_ptr<Region> open(const View& view, bool create) {
  auto region = find(view);
  if (!region && create && is_on && view.span && device_memory.segment_at(view.first))
    region = add({.start = view.storage, .size = view.storage_size, .settled = view.storage_size});
  if (!region) return nullptr;
  add_mask(*region);
  region->launches++;
  return region;
}

void carry(Region& region, const View& view, const Origin& origin) {
  region.carried = origin;
  region.settled = std::min<size_t>(region.settled, view.first - region.start);
}

// The kernel may have overwritten the byte since it loaded it.
Origin origin_at(const void* address) {
  Lock lock(state_mutex);
  auto region = find(View(address, 1));
  return !region ? Origin() : region->mask && *region->mask_at(address) == kCarried ? region->carried : region->own;
}

void add_report(Use use, std::string_view op, const Origin& origin, std::string_view file = "", int line = 0) {
  int site = current_site();
  Lock lock(state_mutex);
  Report made{use, site, origin.birth, origin.site, origin.computed_at, line, 0, interned(op), origin.computed_by, interned(file)};
  reports.try_emplace(made.key(), made).first->second.count++;
}

}  // namespace

Origin Origin::after(std::string_view op) const {
  if (computed_by) return *this;
  int at = current_site();
  Lock lock(state_mutex);
  return {birth, site, interned(op), at};
}

View::View(const c10::StorageImpl& bytes) : View(const_cast<c10::StorageImpl&>(bytes)._mutable_data_ptr_no_checks().get(), 0) {
  if (first) storage_size = run = span = bytes.nbytes();
}

View::View(const c10::TensorImpl& tensor) {
  if (!tensor.unsafe_storage() || tensor.is_nested() || tensor.has_symbolic_sizes_strides() || !tensor.numel()) return;
  auto* bytes = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (!(storage = (char*)bytes->_mutable_data_ptr_no_checks().get())) return;
  storage_size = bytes->nbytes();
  size_t item = tensor.itemsize();
  first = storage + tensor.storage_offset() * item;
  auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t i = 0; i < sizes.size(); i++)
    if (sizes[i] > 1 && strides[i]) steps.emplace_back(strides[i] * item, sizes[i]);
  std::sort(steps.begin(), steps.end());
  auto step = steps.begin();
  for (run = item; step != steps.end() && step->first <= run; ++step) run += step->first * (step->second - 1);
  steps.erase(steps.begin(), step);
  span = run;
  for (auto [stride, count] : steps) span += stride * (count - 1);
  if (first + span > storage + storage_size) span = 0;  // The storage has shrunk under it.
}

bool may_be_undefined(const View& view) {
  Lock lock(state_mutex);
  auto region = find(view);
  return region && !is_settled(view, *region);
}

std::optional<Origin> origin_in(const View& view) {
  Lock lock(state_mutex);
  return first_origin(view);
}

std::shared_ptr<Region> masked(const View& view) {
  Lock lock(state_mutex);
  auto region = find(view);
  if (region) add_mask(*region);
  return region;
}

std::shared_ptr<Region> receive(const View& view, const Origin& origin) {
  Lock lock(state_mutex);
  auto region = open(view, true);
  if (region) carry(*region, view, origin);
  return region;
}

std::shared_ptr<Region> hold(std::shared_ptr<Region> region) {
  Lock lock(state_mutex);
  region->launches++;
  return region;
}

void release(Region& region) {
  Lock lock(state_mutex);
  region.launches--;
  if (auto entry = regions.find(region.start); entry != regions.end() && entry->second.get() == &region) settle(region);
}

void define(const View& view) {
  Lock lock(state_mutex);
  auto region = find(view);
  if (!region || is_settled(view, *region)) return;
  size_t offset = view.first - region->start;
  if (!region->mask && view.steps.empty() && offset <= region->settled) {
    region->settled = offset + view.run;
  } else {
    add_mask(*region);
    each_run(view, *region, [&](uint8_t* run) { return !memset(run, kDefined, view.run); });
  }
  settle(*region);
}

void allocated(const c10::StorageImpl& storage) {
  View view(storage);
  if (!is_on || !view.span) return;
  Origin origin{streams.capture_of(current_stream()) ? CAPTURED : EMPTY, current_site()};
  Lock lock(state_mutex);
  if (!is_captured_input(view)) add({.start = view.first, .size = view.span, .own = origin});
}

void capture_uses(const View& view) {
  if (!is_on || !view.span) return;
  Lock lock(state_mutex);
  auto region = find(view);
  bool holds_nothing = region && !region->mask && !region->settled;
  if (!holds_nothing && !is_captured_input(view)) captured_inputs[view.first] = view.span;
}

void captures_ended() {
  Lock lock(state_mutex);
  captured_inputs.clear();
}

Resizing::Resizing(const c10::StorageImpl& storage) : storage_(&storage), before_(storage) {
  if (!any()) return;
  Lock lock(state_mutex);
  region_ = find(before_);
}

void Resizing::finish(bool growth_is_written) const {
  View now(*storage_);
  if (!is_on || now.first == before_.first || !now.span) return;
  size_t kept = std::min(before_.span, now.span);
  bool has_old = region_ && region_->start == before_.first && region_->settled < kept;
  bool has_new = !growth_is_written && now.span > kept;
  if (!has_old && !has_new) return;
  Region moved{.start = now.first, .size = now.span, .settled = has_old ? region_->settled : kept};
  moved.own = has_old ? region_->own : Origin{GROWN, current_site()};
  if (has_old && (region_->mask || growth_is_written)) {
    moved.carried = region_->carried;
    add_mask(moved);
    if (region_->mask) memcpy(moved.mask.get(), region_->mask.get(), kept);
    if (growth_is_written) memset(moved.mask.get() + kept, kDefined, now.span - kept);
  }
  Lock lock(state_mutex);
  settle(*add(moved));
}

void forget(const void* start, size_t bytes) {
  Lock lock(state_mutex);
  erase((const char*)start, bytes);
}

void report(Use use, std::string_view op, const Origin& origin, bool is_replay) {
  if (is_on && (is_replay || !is_hidden())) add_report(use, op, origin);
}

extern "C" {

uint8_t* gpucheck_shadow_open(const void* start, size_t bytes, bool create) {
  if (!create && !any()) return nullptr;
  Lock lock(state_mutex);
  auto region = open(View(start, bytes), create);
  return region ? opened.emplace_back(region)->mask_at(start) : nullptr;
}

void gpucheck_shadow_stored(const void* start, size_t bytes, const void* loaded_from, const char* kernel) {
  if (!any()) return;
  Origin origin = origin_at(loaded_from).after(kernel);
  View view(start, bytes);
  Lock lock(state_mutex);
  if (auto region = find(view)) carry(*region, view, origin);
}

void gpucheck_shadow_used(const void* loaded_from, const char* kernel, const char* file, int line) {
  if (any()) add_report(ADDRESS, kernel, origin_at(loaded_from), file ? file : "", line);
}

void gpucheck_shadow_close() {
  for (auto& region : std::exchange(opened, {})) release(*region);
}

void gpucheck_shadow_define(const void* start, size_t bytes) {
  if (any()) define(View(start, bytes));
}

// What shadow.py calls.

void gpucheck_shadow_start(int (*site)(), bool (*hidden)()) {
  current_site = site, is_hidden = hidden;
  is_on = true;
  follow_kernels(true);
}

void gpucheck_shadow_stop() {
  follow_kernels(false);
  Lock lock(state_mutex);
  is_on = has_regions = false;
  regions.clear();
  reports.clear();
}

bool gpucheck_shadow_any() { return any(); }

void gpucheck_shadow_read_downloads(int change) { downloads_are_read += change; }

void gpucheck_shadow_define_tensor(const c10::TensorImpl* tensor) {
  if (any()) define(View(*tensor));
}

void gpucheck_shadow_define_storage(const c10::StorageImpl* storage) {
  if (any()) define(View(*storage));
}

size_t gpucheck_shadow_count(const c10::TensorImpl* tensor) {
  View view(*tensor);
  size_t count = 0;
  if (auto region = may_be_undefined(view) ? masked(view) : nullptr)
    each_run(view, *region, [&](uint8_t* run) { return count += view.run - std::count(run, run + view.run, kDefined), false; });
  return count;
}

void gpucheck_shadow_report_parameter(const c10::TensorImpl* tensor, const char* optimizer) {
  View view(*tensor);
  if (auto region = masked(view)) report(PARAMETER, optimizer, region->carried);
  define(view);  // Or each later use of the model would repeat it.
}

bool gpucheck_shadow_take(Report* next) {
  Lock lock(state_mutex);
  if (reports.empty()) return false;
  *next = reports.extract(reports.begin()).mapped();
  return true;
}
}

}  // namespace simulator::shadow
